"""The worker that holds the toolchain: it compiles and runs one program after another."""

import importlib
import os
import time
import traceback
from pathlib import Path
from typing import Any

from ttchop.deps import files
from ttchop.ir.host_tables import why_tables_do_not_fit
from ttchop.ir.memory import account_of, trace_region
from ttchop.ir.partitioned import STAGE, result_specs
from ttchop.ir.translate.frame import VALUES_FILE
from ttchop.ir.ttnn import UnreadableTtnnError
from ttchop.ir.worker import input_values
from ttchop.ir.worker.bridges import bridge
from ttchop.ir.worker.input_values import Array, Sample
from ttchop.records.depths import DEPTHS
from ttchop.records.job import Job
from ttchop.records.machines import ONE_CHIP
from ttchop.records.manifest import Manifest
from ttchop.records.targets import Target
from ttchop.targets.libtt import is_libtt
from ttchop.targets.pjrt.messages import (
    Broken,
    Compiled,
    Doubt,
    Finished,
    OpenDevice,
    PjrtSetup,
    RunJob,
    SoFar,
)
from ttchop.targets.pjrt.stages import stage_file
from ttchop.targets.pjrt.worker import client, plugin
from ttchop.targets.pjrt.worker.on_cpus import check_partitioned
from ttchop.targets.too_large import verdict_of_account
from ttchop.targets.worker.numbers import check_numbers
from ttchop.targets.worker.saved_values import sample_of
from ttchop.targets.worker.shards import copies
from ttchop.workers.channel import Channel

_UNCOUNTED = (
    "ttchop cannot count the program's memory, as it does not know {}. This is a fault of ttchop, and says"
    " nothing about the model. Use a release of ttchop that knows this plugin, or report this message."
)
_setup: PjrtSetup
_target: Target


class _RefusedError(Exception):
    """The plugin raised an error for the program."""


def prepare(channel: Channel) -> None:
    """Loads the plugin in the fork server. No device is opened, as that would not survive a fork."""
    global _setup, _target
    _setup = channel.receive(PjrtSetup)
    _target = _setup.target
    os.environ["TMPDIR"] = os.getcwd()  # the server's own folder, into which libtt unpacks its runtime
    if _target.plugin:
        plugin.load(_target, Path(_setup.kernels))
    if _setup.runs:
        importlib.import_module("jax")


def dependencies() -> Manifest:
    """Returns the folder of the runtime's files, which gc may remove from under a resident."""
    runtime = os.path.join(_setup.kernels, "runtime")
    return Manifest(files={runtime: files.stamp(runtime)})


def serve(channel: Channel) -> None:
    serve_device(channel, channel.receive(OpenDevice))


def serve_device(channel: Channel, opening: OpenDevice) -> None:
    """Opens the device, and answers jobs until the runner hangs up."""
    for name, value in opening.environ.items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
    device = client.open_device() if _target.plugin else client.host()
    device.is_libtt = is_libtt(_target)
    channel.send(device.arch)
    try:
        while True:
            task = channel.receive(RunJob)
            try:
                if opening.skips_kernels and DEPTHS[task.job.depth].builds_kernels:
                    raise AssertionError("a worker that skips kernels was given a job that needs them")
                channel.send(_run_job(task, device, channel))
            except _RefusedError as error:
                channel.send(Finished(error=str(error)))
            except UnreadableTtnnError as error:
                channel.send(Broken(_UNCOUNTED.format(error)))
            except client.TooFewChipsError as error:
                channel.send(Broken(f"{error}. Are the cards linked to each other?"))
            except MemoryError:
                channel.send(Broken("it asked for more memory than this machine has. Use smaller inputs."))
            except Exception:
                channel.send(Broken(traceback.format_exc()))
    finally:
        if _target.info.uses_cards:  # a card that is not closed in order may need a reset
            plugin.shut_down(_target)


def _run_job(request: RunJob, device: client.Device, channel: Channel) -> Finished:
    """Compiles a job's program, and runs it and compares its numbers as far as the job asks."""
    job, folder = request.job, Path(request.folder)
    options = {**job.compile_options, "export_path": request.folder, "export_model_name": "program"}
    started, sharded = time.perf_counter(), job.program.mesh != ONE_CHIP
    text, unbridged = bridge(job.text) if sharded and device.is_libtt else (job.text, [])
    if doubt := max(unbridged, key=lambda op: op.split, default=None):
        channel.send(Doubt(*doubt))
    executable = _call_plugin(device.compile, text, options, job.program.mesh)
    compiled = Compiled(time.perf_counter() - started)
    if sharded:
        compiled.result_specs = result_specs(stage_file(folder, STAGE).decode(errors="replace"), job.program)
    ttnn = stage_file(folder, "ttnn").decode(errors="replace")
    info, runs = _target.info, DEPTHS[job.depth].runs and not (doubt and doubt.split)
    if request.on_cpus:
        channel.send(compiled)
        return _run_on_cpus(job, folder, channel) if runs and sharded else Finished(only_compiled=True)
    if info.tenstorrent_code and (account := account_of(ttnn, trace_region(os.environ))):
        compiled.memory = account.memory
        if account.memory.too_large and not (runs and info.uses_cards):  # a card answers for itself
            compiled.refusal = verdict_of_account(job.program, account, ttnn)
    channel.send(compiled)
    crowded = compiled.memory is not None and compiled.memory.crowded
    runs &= not _target.describes_machine  # the plugin would skip the run, and call that a success
    if compiled.refusal or not runs or (job.runs_only_if_crowded and not crowded):
        return Finished(only_compiled=True)

    if why := why_tables_do_not_fit(ttnn, job.host_budget):
        return Finished(unable=why)
    sample, compares = sample_of(job), job.tolerance is not None and info.compares_numbers
    if (inputs := _inputs(job, sample, compares)) is None:
        types = ", ".join(map(str, job.program.inputs))
        return Finished(unable=f"ttchop cannot make values for its arguments: {types}")
    started = time.perf_counter()
    if sharded:
        parts = _call_plugin(device.run_on_mesh, executable, inputs, job.program, compares)
        outcomes = copies(parts, compiled.result_specs, job.program.mesh)
    else:
        outcomes = iter([_call_plugin(device.run, executable, inputs, compares)])
    ran = time.perf_counter()
    if not compares:
        return Finished(seconds={"run": ran - started})
    for results in outcomes:
        compared = check_numbers(
            job,
            inputs,
            results,
            sample,
            device=device if info.tenstorrent_code else None,
            reference=lambda text, values: client.host().evaluate(text, values),
            so_far=lambda partial: channel.send(SoFar(partial)),
            values=folder / VALUES_FILE if ttnn else None,
            result_specs=compiled.result_specs,
        )
        if not all(level.passed for level in compared.levels):
            break
    return Finished(seconds={"run": ran - started, "compare": time.perf_counter() - ran}, compared=compared)


def _inputs(job: Job, sample: Sample | None, compares: bool) -> list[Array] | None:
    """Returns values for a job's arguments, or None if there can be none."""
    if sample:
        return [packed.array() for packed in sample.inputs]
    tensors = job.program.inputs
    try:
        if _target.info.compares_numbers:
            return input_values.seeded(tensors, compares)
        return input_values.zeros(tensors)
    except (KeyError, TypeError, ValueError):  # a token, a dynamic size, a type that numpy lacks
        return None


def _run_on_cpus(job: Job, folder: Path, channel: Channel) -> Finished:
    """Checks the numbers of the program that the plugin has partitioned. Only PyTorch's can judge them."""
    started, sample = time.perf_counter(), sample_of(job)
    if sample is None or job.tolerance is None:
        return Finished(only_compiled=True)
    compared = _call_plugin(
        check_partitioned, job, folder, sample, lambda partial: channel.send(SoFar(partial))
    )
    return Finished(seconds={"run": time.perf_counter() - started}, compared=compared)


def _call_plugin(call: Any, *arguments: object) -> Any:
    try:
        return call(*arguments)
    except RuntimeError as error:
        raise _RefusedError(str(error)) from None
