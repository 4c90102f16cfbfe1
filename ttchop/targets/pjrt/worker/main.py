"""The worker role that holds the toolchain: it compiles and runs one program after another."""

import importlib
import os
import time
import traceback
from functools import cache
from pathlib import Path
from typing import Any

from ttchop.ir.worker import input_values
from ttchop.records.job import Job
from ttchop.records.targets import Target
from ttchop.targets.pjrt.messages import Broken, Compiled, Finished, Open, PjrtSetup, RunJob, SoFar
from ttchop.targets.pjrt.worker import client, plugin
from ttchop.targets.worker import numbers
from ttchop.workers.channel import Channel

_target: Target
_host = cache(client.Host)


class _RefusedError(Exception):
    """The plugin raised."""


def prepare(channel: Channel) -> None:
    global _target
    setup: PjrtSetup = channel.receive(PjrtSetup)
    _target = setup.target
    if _target.plugin:
        plugin.load(_target, Path(setup.kernels))
    if setup.runs:
        importlib.import_module("jax")


def serve(channel: Channel) -> None:
    os.environ.update(channel.receive(Open).environ)
    device = client.open_device() if _target.plugin else _host()
    channel.send(device.arch)
    try:
        while True:
            task = channel.receive(RunJob)
            try:
                channel.send(_examine(task, device, channel))
            except _RefusedError as error:
                channel.send(Finished(error=str(error)))
            except Exception:
                channel.send(Broken(traceback.format_exc()))
    finally:
        if _target.name == "device":  # a card that is not closed in order may need a reset
            plugin.shut_down(_target)


def _examine(task: RunJob, device: client.Device, channel: Channel) -> Finished:
    job = task.job
    options = {**job.compile_options, "export_path": task.folder, "export_model_name": "program"}
    started = time.perf_counter()
    executable = _ask(device.compile, job.text, options)
    channel.send(Compiled(time.perf_counter() - started))
    if job.depth == "compile":
        return Finished()
    real = input_values.read_sample(job.sample) if job.sample else None
    if real:
        inputs = [packed.array() for packed in real.inputs]
    else:
        try:
            inputs = (input_values.seeded if _target.info.compares_numbers else input_values.zeros)(
                job.program.inputs
            )
        except (KeyError, TypeError, ValueError):  # a token, a dynamic size, a type that numpy lacks
            types = ", ".join(map(str, job.program.inputs))
            return Finished(unable=f"ttchop cannot make values for its arguments: {types}")
    compares = job.tolerance is not None and _target.info.compares_numbers
    started = time.perf_counter()
    results = _ask(device.run, executable, inputs, compares)
    ran = time.perf_counter()
    finished = _compare(job, real, inputs, results, device, channel) if compares else Finished()
    finished.seconds = {"run": ran - started} | ({"compare": time.perf_counter() - ran} if compares else {})
    return finished


def _ask(call: Any, *arguments: object) -> Any:
    try:
        return call(*arguments)
    except RuntimeError as error:
        raise _RefusedError(str(error)) from None


def _compare(
    job: Job,
    real: input_values.Sample | None,
    inputs: list[input_values.Array],
    results: list[input_values.Array],
    device: client.Device,
    channel: Channel,
) -> Finished:
    channel.send(
        SoFar(Finished(uncompared="XLA's CPU backend crashed or hung on it, so there is no reference"))
    )
    try:
        reference = results if _target.name == "cpu" else _host().evaluate(job.text, inputs)
    except RuntimeError as error:
        return Finished(uncompared=f"XLA's CPU backend cannot run it: {error}")
    levels = []
    expected = [packed.array() if packed else None for packed in real.expected] if real else []
    if any(value is not None for value in expected):
        levels.append(numbers.check(job, "export", expected, reference))
        if levels[0].passed:  # errors add up, so the device is held against PyTorch itself
            reference = [
                ours if theirs is None else theirs for theirs, ours in zip(expected, reference, strict=True)
            ]
    line = None
    if _target.name != "cpu":
        levels.append(numbers.check(job, "device", reference, results))
        if real and not levels[-1].passed:
            channel.send(SoFar(Finished(levels=tuple(levels))))
            line = numbers.first_bad_line(job, inputs, device, _host())
    return Finished(levels=tuple(levels), first_bad_line=line)
