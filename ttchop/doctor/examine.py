"""Runs the checks of `ttchop doctor` in order."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

from ttchop.config.store import open_store
from ttchop.doctor import Check
from ttchop.doctor.installation import installation
from ttchop.doctor.self_test import self_test
from ttchop.doctor.trials import ANOTHER_STORE, try_export, try_store, try_target, try_wheel
from ttchop.errors import InputError, ToolError, TtchopError
from ttchop.frontends import choice
from ttchop.records.front_ends import DEFAULT_FRONT_END
from ttchop.records.machines import Arch
from ttchop.records.options import ModelSpec, Options
from ttchop.records.targets import WITHOUT_CARD, Machine, Target
from ttchop.targets.cards import with_only
from ttchop.targets.resolve import resolve
from ttchop.targets.ttnn_wheel import RUNTIME_COMMAND, SETUP_COMMAND, home, simulator_in, wheel_in
from ttchop_cache import Store, StoreError

_COMMITS = ("tt-xla", "tt-mlir", "tt-metal")  # the parts of a target that are commits, shown if it has them


def examine(
    options: Options, machine: Machine, cache_dir: Path | None, run_self_test: bool
) -> Iterator[Check]:
    """Yields each check as it ends. One that needs a part which is known to be broken is left out.

    The export is tried while the target is, as each takes seconds. The self-test takes its place.
    """
    broken: set[str] = set()

    def record(check: Check) -> Check:
        if check.state == "problem":
            broken.add(check.name)
        return check

    yield from map(record, installation())
    try:
        store = open_store(cache_dir, remote="")
    except (InputError, StoreError) as error:
        yield Check("store", "problem", str(error), ANOTHER_STORE)
        return
    with store, ThreadPoolExecutor(1) as background:
        yield record(try_store(store))
        target, front_end = None, DEFAULT_FRONT_END
        if not broken & {"system", "jax", "cards", "store"}:
            target, check = _find_target(options, machine, store)
            yield record(check)
        if target:
            try:
                front_end = choice.choose(ModelSpec(options=options), target)
            except ToolError as error:
                yield record(Check("front end", "problem", str(error)))
        skipped = run_self_test or broken & {"python", "torch", "front end"}
        export = None if skipped else background.submit(try_export, front_end)
        if target:
            yield from map(record, try_target(target, machine, store))
            if target.info.tenstorrent_code and not target.info.simulates:
                yield _try_runtime(options, store)
            if not target.info.simulates:
                yield from _try_simulators(options, store)
        if export:
            yield export.result()
        if run_self_test and target and not broken:
            yield from self_test(target, options, machine, store)
        elif run_self_test:
            yield Check("self-test", "note", "not run: mend the problems above first")


def _try_runtime(options: Options, store: Store) -> Check:
    """Checks the `ttnn` wheel on its mock card, if it is installed."""
    version = wheel_in(home()).version
    if version is None:
        return Check(
            "runtime", "note", f"no ttnn wheel; `{RUNTIME_COMMAND}` lets large models run on the mock"
        )
    try:
        check = try_wheel(resolve(Options(target=WITHOUT_CARD, plugin=options.plugin), store), store)
    except TtchopError as error:
        check = Check("runtime", "problem", str(error).partition("\n")[0])
    remedy = None if check.state == "ok" else f"remove {wheel_in(home()).folder}, and run {RUNTIME_COMMAND}"
    return Check("runtime", check.state, f"{check.detail} (ttnn {version}, in {home()})", remedy)


def _try_simulators(options: Options, store: Store) -> Iterator[Check]:
    """Checks each simulator that `ttchop setup sim` has installed."""
    installed = {arch: simulator_in(home(), arch) for arch in get_args(Arch)}
    installed = {arch: library for arch, library in installed.items() if library.parent.exists()}
    if not installed:
        yield Check("simulator", "note", f"none is set up; `{SETUP_COMMAND}` gives numbers without a card")
    for arch, library in installed.items():
        remedy = f"{SETUP_COMMAND} --arch {arch}"
        try:
            target = resolve(Options(simulator=str(library), plugin=options.plugin), store)
            [check] = try_target(target, Machine(), store)
        except TtchopError as error:
            check = Check("simulator", "problem", str(error).partition("\n")[0])
        where = f" ({arch}, in {library.parent.parent})"
        yield Check("simulator", check.state, check.detail + where, None if check.state == "ok" else remedy)


def _find_target(options: Options, machine: Machine, store: Store) -> tuple[Target | None, Check]:
    """Returns the target that a build would use, or None if there is none, and the check that says so."""
    try:
        target = resolve(options, store, with_only(machine.devices, os.environ))
    except ToolError as error:
        # The message's second line, if it has one, is the command that installs what is missing.
        detail, _, command = str(error).partition("\n")
        return None, Check("target", "problem", detail, command.strip() or None)
    commits = [f"{name} {target.parts[name][:8]}" for name in _COMMITS if name in target.parts]
    return target, Check("target", "ok", ", ".join([target.name, target.arch, target.label, *commits]))
