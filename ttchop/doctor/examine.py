"""The doctor's round, in order. A part that is known to be broken is not tried."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ttchop.config.store import open_store
from ttchop.doctor import Check
from ttchop.doctor.installation import installation
from ttchop.doctor.self_test import self_test
from ttchop.doctor.trials import ANOTHER_STORE, try_export, try_store, try_target
from ttchop.errors import InputError, ToolError
from ttchop.frontends import choice
from ttchop.records.options import ModelSpec, Options
from ttchop.records.targets import Machine, Target
from ttchop.targets.resolve import resolve
from ttchop_cache import Store, StoreError

_COMMITS = ("tt-xla", "tt-mlir", "tt-metal")


def examine(options: Options, machine: Machine, cache_dir: Path | None, whole_path: bool) -> Iterator[Check]:
    broken: set[str] = set()

    def noted(check: Check) -> Check:
        if check.state == "problem":
            broken.add(check.name)
        return check

    yield from map(noted, installation())
    try:
        store = open_store(cache_dir, remote="")
    except (InputError, StoreError) as error:
        yield Check("store", "problem", str(error), ANOTHER_STORE)
        return
    with store, ThreadPoolExecutor(1) as background:
        yield noted(try_store(store))
        target, exporting = None, "torch-xla"
        if not broken & {"system", "jax", "cards", "store"}:
            target, check = _find_target(options, store)
            yield noted(check)
        if target:
            try:
                exporting = choice.choose(ModelSpec(options=options), target)
            except ToolError as error:
                yield noted(Check("front end", "problem", str(error)))
        skipped = whole_path or broken & {"python", "torch", "front end"}
        export = None if skipped else background.submit(try_export, exporting)
        if target:
            yield from map(noted, try_target(target, machine, store))
        if export:
            yield export.result()
        if whole_path and target and not broken:
            yield from self_test(target, options, machine, store)
        elif whole_path:
            yield Check("self-test", "note", "not run: mend the problems above first")


def _find_target(options: Options, store: Store) -> tuple[Target | None, Check]:
    try:
        target = resolve(options, store)
    except ToolError as error:
        detail, _, command = str(error).partition("\n")
        return None, Check("target", "problem", detail, command.strip() or None)
    commits = [f"{name} {target.parts[name][:8]}" for name in _COMMITS if name in target.parts]
    return target, Check("target", "ok", ", ".join([target.name, target.arch, target.label, *commits]))
