"""From the flags of `build` to what the engine needs."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from ttchop.cli.flags import BuildFlags
from ttchop.config.specs import model_spec, with_options
from ttchop.config.store import chosen_remote, config_here, open_store
from ttchop.engine.settings import Settings
from ttchop.engine.suite import Plan
from ttchop.errors import InputError
from ttchop.records.options import CONFIG_FILE, ModelSpec, Options, range_problem
from ttchop.records.targets import Machine
from ttchop_cache import Store, parse_size

if TYPE_CHECKING:
    from ttchop.config.toml import Config


class Planned(NamedTuple):
    plan: Plan
    settings: Settings
    config: "Config | None"  # ./ttchop.toml


def planned(flags: BuildFlags) -> Planned:
    config = config_here()
    lone = _lone_model(flags)
    suite = None if lone else config
    changes = option_changes(vars(flags))
    specs = [lone] if lone else _suite_models(flags.names or [], config)
    plan = Plan(
        specs=tuple(replace(spec, options=with_options(spec.options, changes)) for spec in specs),
        config=suite.path if suite else None,
        folder=flags.dir or (suite.dir if suite else None),
        tags=tuple(flags.tag or ()),
    )
    for name, number in (("budget", flags.budget), ("recheck", flags.recheck), ("jobs", flags.jobs)):
        if number is not None and (problem := range_problem(name, number)):
            raise InputError(f"--{name} {problem}")
    devices = tuple((flags.devices or "").replace(",", " ").split())
    settings = Settings(
        use_cache=not flags.no_cache,
        retry_failed=flags.retry_failed,
        recheck=flags.recheck or 0.0,
        budget=flags.budget or (suite.budget if suite else None),
        machine=Machine(jobs=flags.jobs, devices=devices, reset_command=flags.reset_command, ray=flags.ray),
        log_ops=os.environ.get("TTCHOP_VERBOSE", "").lower() not in ("", "0", "false", "no", "off"),
    )
    return Planned(plan, settings, config)


def store_for(flags: BuildFlags, config: "Config | None") -> Store:
    remote = chosen_remote(flags.remote_cache, lambda: config)
    return open_store(
        flags.cache_dir, remote, flags.remote_read_only or bool(config and config.remote_read_only)
    )


def option_changes(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of Options that flags set."""
    given = {name: flags.get(name) for name in Options.__struct_fields__}
    changes = {name: value for name, value in given.items() if value is not None and value is not False}
    for pair in flags.get("option") or ():
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise InputError(f"--option takes KEY=VALUE, not {pair!r}")
        changes.setdefault("compile_options", {})[key] = value
    if "host_budget" in changes:
        try:
            changes["host_budget"] = parse_size(changes["host_budget"])
        except ValueError as error:
            raise InputError(f"--host-budget: {error}") from None
    return changes


def _lone_model(flags: BuildFlags) -> ModelSpec | None:
    names = flags.names or []
    if flags.ir:
        if (
            flags.model_path
            or flags.inputs_path
            or any(name.partition("::")[0].endswith(".py") for name in names)
        ):
            raise InputError("give a model or --ir, not both")
        return ModelSpec(ir=tuple(map(os.path.abspath, [*flags.ir, *names])))  # as after `--ir *.mlir`
    if not (flags.model_path or any(map(_is_file, names))):
        if flags.inputs_path:
            raise InputError("--inputs-path needs a model: give --model-path FILE.py::FUNCTION")
        return None
    if len(names) + bool(flags.model_path) > 1:
        raise InputError(f"give one model. To build several, list them in {CONFIG_FILE}.")
    return model_spec(flags.model_path or names[0], flags.inputs_path)


def _is_file(name: str) -> bool:
    return name.endswith(".py") or "::" in name or os.sep in name


def _suite_models(names: list[str], config: "Config | None") -> list[ModelSpec]:
    if config is None:
        asked = f"{names[0]} is no .py file" if names else "no model was given"
        raise InputError(f"{asked}, and there is no {CONFIG_FILE} here. Try `ttchop build model.py`.")
    listed = {spec.name or "": spec for spec in config.models}
    for name in names:
        if name not in listed:
            from difflib import get_close_matches

            nearest = get_close_matches(name, list(listed), n=1, cutoff=0)[0]
            raise InputError(f"{CONFIG_FILE} has no model {name!r}. The nearest is {nearest}.")
    return [listed[name] for name in dict.fromkeys(names or listed)]
