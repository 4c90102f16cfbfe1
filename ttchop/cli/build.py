"""`ttchop build`: turns the flags into a plan, builds it and prints the result. `watch` does so in a loop."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ttchop.cli.flags import BuildFlags, device_names
from ttchop.cli.output import show, show_json, wants_colour
from ttchop.cli.progress import Progress
from ttchop.config.residents import chosen_residence
from ttchop.config.specs import is_model_folder, model_spec, with_options
from ttchop.config.store import open_store
from ttchop.config.toml import Config, config_here
from ttchop.engine.context.settings import Settings
from ttchop.errors import UNDECIDED_EXIT_CODE, InputError, ToolError
from ttchop.records.options import CONFIG_FILE, HUB_PREFIX, ModelSpec
from ttchop.records.targets import Machine
from ttchop.text import count, nearest, one_line

# `ttchop --help` and shell completion import this file too, so the engine loads only when a build starts.
if TYPE_CHECKING:
    from ttchop.builder import Built, Plan
    from ttchop.diff import Diff
    from ttchop.engine.context.session import Session
    from ttchop.engine.context.state import BuildState
    from ttchop.runs.opened import OpenRun
    from ttchop_cache import Store


def build(flags: BuildFlags) -> None:
    """Test a model's ops on Tenstorrent's toolchain, doing again only what changed.

    Exits 0 if the model passed, 1 if it has failures, 2 for bad input, 3 if the tool or the toolchain
    could not do the job, and 4 if nothing failed but the evidence is too weak for a pass.

    \b
    Examples:
      ttchop build model.py
      ttchop build model.py --depth fit --explain
      ttchop build hf:google-bert/bert-base-uncased --arg seq=64
      ttchop build tt-forge-models/gpt2/pytorch/loader.py --variant Default
      ttchop build --model-path net.py::make --inputs-path net.py::sample --dir out
      ttchop build --ir collected_irs
    """
    plan, settings = plan_build(flags)
    with open_store_of(flags) as store, open_session(store, settings) as (session, progress):
        code = build_once(flags, plan, session, progress, [])
    sys.exit(code)


# Planning


def plan_build(flags: BuildFlags) -> tuple[Plan, Settings]:
    """Returns what to build and how, from the flags and, for a suite, from ./ttchop.toml."""
    from ttchop.builder import Plan

    if flags.ray_models and (flags.ray is None or flags.no_cache or flags.retry_failed or flags.recheck):
        raise InputError(
            "--ray-models needs --ray, and does not go with --no-cache, --retry-failed or --recheck"
        )
    single = _single_model(flags)
    suite = None if single else config_here()
    specs = [single] if single else _suite_models(flags.names or [], suite)
    plan = Plan(
        specs=tuple(replace(spec, options=with_options(spec.options, flags.options)) for spec in specs),
        config=suite.path if suite else None,
        folder=flags.dir or (suite.dir if suite else None),
        tags=tuple(flags.tag or ()),
    )
    machine = Machine(
        jobs=flags.jobs,
        devices=device_names(flags.devices),
        reset_command=flags.reset_command,
        ray=flags.ray,
        residence=chosen_residence(sys.stdout.isatty()),
    )
    settings = Settings(
        use_cache=not flags.no_cache,
        retry_failed=flags.retry_failed,
        recheck=flags.recheck or 0.0,
        budget=flags.budget or (suite.budget if suite else None),
        machine=machine,
        models_on_nodes=flags.ray_models,
        log_ops=os.environ.get("TTCHOP_VERBOSE", "").lower() not in ("", "0", "false", "no", "off"),
    )
    return plan, settings


def _single_model(flags: BuildFlags) -> ModelSpec | None:
    """Returns the model or the IR that the flags name by its files, or None if they ask for a suite."""
    names = flags.names or []
    if flags.ir:
        names_python = any(name.partition("::")[0].endswith(".py") for name in names)
        names_hub = any(name.startswith(HUB_PREFIX) for name in names)
        if flags.model_path or flags.inputs_path or names_python or names_hub:
            raise InputError("give a model or --ir, not both")
        # The shell expands `--ir *.mlir` into one value of the flag and further names.
        return ModelSpec(ir=tuple(map(os.path.abspath, [*flags.ir, *names])))
    if not (flags.model_path or any(map(_names_model, names))):
        if flags.inputs_path:
            raise InputError("--inputs-path needs a model: give --model-path FILE.py::FUNCTION")
        return None
    models = [flags.model_path, *names] if flags.model_path else names
    if len(models) > 1:
        raise InputError(f"give one model. To build several, list them in {CONFIG_FILE}.")
    return model_spec(models[0], flags.inputs_path)


def _names_model(name: str) -> bool:
    """Returns whether a word is a model itself. A name in ttchop.toml wins over a folder that has it too."""
    if name.endswith(".py") or name.startswith(HUB_PREFIX) or "::" in name or os.sep in name:
        return True
    return is_model_folder(name) and not (
        (suite := config_here()) and any(spec.name == name for spec in suite.models)
    )


def _suite_models(names: list[str], config: Config | None) -> list[ModelSpec]:
    """Returns the suite's models that have these names, or all of them if there is no name."""
    if config is None:
        asked = f"{names[0]} is no .py file" if names else "no model was given"
        raise InputError(f"{asked}, and there is no {CONFIG_FILE} here. Try `ttchop build model.py`.")
    listed = {spec.name or "": spec for spec in config.models}
    for name in names:
        if name not in listed:
            raise InputError(f"{CONFIG_FILE} has no model {name!r}. The nearest is {nearest(name, listed)}.")
    return [listed[name] for name in dict.fromkeys(names or listed)]


# Building


def open_store_of(flags: BuildFlags) -> Store:
    return open_store(flags.cache_dir, flags.remote_cache, flags.remote_read_only, use_config=True)


@contextmanager
def open_session(store: Store, settings: Settings) -> Iterator[tuple[Session, Progress]]:
    """Opens a session that shows its progress on stderr."""
    from ttchop.engine.context.session import Session

    with Progress() as progress, Session(store, settings, progress) as session:
        yield session, progress


def build_once(
    flags: BuildFlags, plan: Plan, session: Session, progress: Progress, states: list[BuildState]
) -> int:
    """Builds the plan, writes and prints what the flags ask for, and returns the exit code.

    Each model's state is added to `states` as the build goes, so the caller has it after an error too.
    """
    from ttchop.builder import build_run, exit_code
    from ttchop.runs.opened import OpenRun

    if flags.junit:
        _check_writable(flags.junit)
    # The baseline is opened first, as the build moves `latest` and may overwrite the baseline's folder.
    baseline = _open_baseline(flags.baseline, plan, session) if flags.baseline else None
    try:
        built = build_run(session, plan, states)
    except KeyboardInterrupt:
        progress.interrupted()
        raise
    finally:
        progress.clear()
    _write_junit_and_dump(flags, built, session)
    diff, code = None, exit_code(built.run)
    if baseline:
        from ttchop.diff import compare

        diff = compare(baseline, OpenRun(built.run, session.store.get_blob))
        if not any(model.exit_code for model in built.run.models):  # an error outranks the diff
            code = diff.exit_code or (UNDECIDED_EXIT_CODE if flags.bisect and built.run.undecided else 0)
    _print_result(flags, built, diff)
    if session.interrupted:
        raise KeyboardInterrupt
    if built.error:
        raise built.error
    found_wrong_hit = any(state.differences for state in states)
    return ToolError.exit_code if found_wrong_hit else code


def _open_baseline(ref: str, plan: Plan, session: Session) -> OpenRun:
    from ttchop.runs.history import open_run

    return open_run(ref, session.store, plan.subject, [spec.name for spec in plan.specs if spec.name])


def _check_writable(path: Path) -> None:
    """Raises InputError if a file could not be written at `path`, so that no build is spent on it."""
    existing = next(one for one in (path, *path.absolute().parents) if os.path.lexists(one))
    right_kind = not path.is_dir() if existing == path else existing.is_dir()
    if not right_kind or not os.access(existing, os.W_OK):
        raise InputError(f"cannot write the file {path}")


# Output


def _write_junit_and_dump(flags: BuildFlags, built: Built, session: Session) -> None:
    if flags.junit:
        from ttchop.report.junit import junit_xml

        try:
            flags.junit.parent.mkdir(parents=True, exist_ok=True)
            flags.junit.write_bytes(junit_xml(built.run))
        except OSError as error:
            raise InputError(f"cannot write {flags.junit}: {error.strerror}") from None
    if flags.dump:
        from ttchop.report.graph import dump_programs

        dump_programs(built.run, session.store, flags.dump)


def _print_result(flags: BuildFlags, built: Built, diff: Diff | None) -> None:
    """Prints the result for people. With --json that goes to stderr, and stdout gets the JSON object."""
    from ttchop.report import terminal
    from ttchop.report.json import run_json

    stream = sys.stderr if flags.json else sys.stdout
    colour = wants_colour(stream)
    causes = _lines_of_all_models(built, lambda state: state.causes + state.linking)
    differences = _lines_of_all_models(built, lambda state: state.differences)
    rechecked = sum(state.rechecked for state in built.states)
    blocks = []
    if flags.explain:
        blocks.append("\n".join(f"why: {cause}" for cause in causes) or "why: nothing changed")
    if flags.recheck:
        total = f"Rechecked {count(rechecked, 'hit')}: {len(differences) or 'none'} came out otherwise."
        blocks.append("\n".join([total, *(f"  {line}" for line in differences)]))
    if flags.profile:
        blocks.append(terminal.profile(built.run, built.states[-1].seconds.get("report", 0.0)))
    blocks.append(terminal.render(built.run, built.folder, colour))
    result = run_json(built.run) if flags.json else {}
    if flags.json and not built.run.suite:  # the saved run lacks the time that its report then took
        result["seconds"] = built.states[0].seconds
    result |= {"folder": built.folder and str(built.folder), "explain": causes}
    if flags.recheck:
        result["recheck"] = {"checked": rechecked, "differences": differences}
    if diff:
        from ttchop.diff.json import as_json
        from ttchop.diff.terminal import render

        blocks.append(render(diff, colour))
        result["diff"] = as_json(diff)
    show("\n\n".join(blocks), stream)
    if flags.json:
        show_json(result)


def _lines_of_all_models(built: Built, lines_of: Callable[[BuildState], list[str]]) -> list[str]:
    """Returns each model's lines without repeats. In a suite, each begins with its model's name."""
    lines = []
    for model, state in zip(built.run.models, built.states, strict=True):
        prefix = f"{model.name}: " if built.run.suite else ""
        lines += [one_line(prefix + line) for line in lines_of(state)]
    return list(dict.fromkeys(lines))
