"""The command that builds a model with given options, for reports to quote."""

import os

from ttchop.records.options import PATH_OPTIONS, ModelSpec, Options


def command_for(spec: ModelSpec, folder: str) -> tuple[str, ...]:
    """As typed in `folder`."""

    def near(path: str) -> str:
        relative = os.path.relpath(path, folder)
        return path if relative.startswith("..") else "./" * relative.startswith("-") + relative

    words = ["ttchop", "build"]
    if spec.model and spec.inputs:
        file = spec.files[0]
        if (spec.model, spec.inputs) == (f"{file}::load_model", f"{file}::get_inputs"):
            words.append(near(file))
        else:
            words += ["--model-path", near(spec.model), "--inputs-path", near(spec.inputs)]
    for path in spec.ir:
        words += ["--ir", near(path)]
    defaults = Options()
    for name in Options.__struct_fields__:
        value, flag = getattr(spec.options, name), "--" + name.replace("_", "-")
        if value == getattr(defaults, name):
            continue
        if value is True:
            words.append(flag)
        elif isinstance(value, dict):
            words += [word for key, item in value.items() for word in ("--option", f"{key}={item}")]
        else:
            for item in value if isinstance(value, tuple) else (value,):
                words += [flag, near(item) if name in PATH_OPTIONS else str(item)]
    return tuple(words)
