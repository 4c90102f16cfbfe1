"""The command that builds a model with given options, for reports to quote."""

import os

from ttchop.records.options import HUB_PREFIX, OPTIONS, ModelSpec, Options, flag_of


def command_for(spec: ModelSpec) -> tuple[str, ...]:
    """Returns the words of the command, as typed in the model's folder if it has one."""
    folder = spec.folder

    def as_typed(path: str) -> str:
        relative = os.path.relpath(path, folder) if folder else path
        if relative.startswith(".."):
            return path
        return f"./{relative}" if relative.startswith("-") else relative

    words = ["ttchop", "build"]
    if place := spec.hub_model:
        words.append(HUB_PREFIX + ("." if os.path.isabs(place) else place))
        if spec.inputs:
            words += ["--inputs-path", as_typed(spec.inputs)]
    elif spec.model and spec.inputs:
        file = spec.files[0]
        if (spec.model, spec.inputs) == (f"{file}::load_model", f"{file}::get_inputs"):
            words.append(as_typed(file))
        else:
            words += ["--model-path", as_typed(spec.model), "--inputs-path", as_typed(spec.inputs)]
    for path in spec.ir:
        words += ["--ir", as_typed(path)]
    defaults = Options()
    for name, option in OPTIONS.items():
        value = getattr(spec.options, name)
        if value == getattr(defaults, name):
            continue
        if value is True:
            words.append(flag_of(name))
            continue
        for item in _items(value):
            words += [flag_of(name), as_typed(item) if option.path else item]
    return tuple(words)


def _items(value: object) -> list[str]:
    """Returns an option's value as one word for each use of its flag."""
    if isinstance(value, dict):
        return [f"{key}={item}" for key, item in value.items()]
    return list(map(str, value)) if isinstance(value, tuple) else [str(value)]
