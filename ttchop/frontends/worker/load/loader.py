"""The recipe of a tt-forge-models loader, which follows tt-xla's runner."""

import functools
import importlib
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ttchop.errors import InputError
from ttchop.frontends.worker.load.arguments import Arguments
from ttchop.frontends.worker.load.experts import check_backend, set_backend
from ttchop.frontends.worker.load.model_and_inputs import float_type
from ttchop.frontends.worker.load.recipe import Recipe
from ttchop.frontends.worker.load.shard_functions import ShardFunctions
from ttchop.frontends.worker.load.user_file import load_function, user_code
from ttchop.frontends.worker.load.zoo import LOADER_CLASS, import_loader
from ttchop.records.options import ModelSpec

# The files beside a loader that tt-xla's runner installs, in its order, each with its flags for pip.
_REQUIREMENTS = {
    "requirements.txt": (),
    "requirements.nodeps.txt": ("--no-deps",),
    "requirements.nodeps.nobuildisolation.txt": ("--no-deps", "--no-build-isolation"),
}
_TRANSFORMERS = "5.5.1"  # tt-xla's, unless a loader's own requirements name another
_PINS_TRANSFORMERS = re.compile(rb"^transformers\s*[=<>~@]", re.MULTILINE)
_TRAINING_BATCH = 2
_LOADERS_NAMES = {"batch": "batch_size", "seq": "seq_len"}  # for the arguments that hf: takes


def loader_recipe(spec: ModelSpec) -> Recipe:
    """Imports a loader, and makes the one of the variant and the phase that the options name."""
    path, options = spec.files[0], spec.options
    with user_code(f"importing {os.path.basename(path)}"):
        module = import_loader(path)
    inputs_method = f"load_inputs_{options.phase}" if options.phase else "load_inputs"
    texts = {_LOADERS_NAMES.get(name, name): text for name, text in options.args.items()}
    arguments = Arguments(texts, {"batch_size": _TRAINING_BATCH} if options.backward else {})
    with user_code(f"making the {LOADER_CLASS}"):
        kind = _class_with(inputs_method, module)
        variant = _variant(kind, options.variant)
        loader = arguments.bind(kind, variant=variant)(variant=variant)
        methods = loader.load_model, getattr(loader, inputs_method)
    dtype = float_type(options.dtype or "bfloat16")
    load = arguments.bind(methods[0], dtype_override=dtype)
    if spec.inputs and spec.inputs != f"{path}::get_inputs":
        get_inputs = arguments.bind(load_function(spec.inputs), dtype_override=dtype)
    else:
        get_inputs = arguments.bind(methods[1], dtype_override=dtype)
    experts = None if arguments.is_offered("experts") else arguments.text("experts")
    check_backend(experts)
    shard_functions = ShardFunctions(loader, arguments)
    arguments.check_all_taken("this loader")
    models = []

    @functools.wraps(load.func)
    def load_tied() -> Any:
        model = load()
        if hasattr(model, "tie_weights"):
            model.tie_weights()
        if experts and isinstance(model, nn.Module):
            set_backend(model, experts)
        models.append(model)
        return model

    @functools.wraps(get_inputs.func)
    def get_inputs_and_rewrite() -> Any:
        inputs = get_inputs()
        if getattr(loader, "requires_model_rewrites", False):  # its inputs have Tenstorrent's sliding cache
            overrides = importlib.import_module("tt_torch.transformers_overrides")
            overrides.override_model_sliding_window_causal_mask(models[-1])
        return inputs

    return Recipe(
        load_tied,
        get_inputs_and_rewrite,
        cast_to=options.dtype,
        train=options.backward,
        moved_with_to=True,
        shard_functions=shard_functions,
    )


@contextmanager
def naming_requirements(path: str) -> Iterator[None]:
    """Adds to an error of the loader's code what it lacks, and how to install what it is written for."""
    try:
        yield
    except InputError as error:
        if not (cause := error.__cause__):
            raise
        lines, folder = [str(error)], Path(path).parent
        if isinstance(cause, ModuleNotFoundError) and cause.name:
            lines.append(f"The loader needs the module {cause.name}, which is not installed.")
        listed = [folder / name for name in _REQUIREMENTS if (folder / name).is_file()]
        if listed:
            lines.append("ttchop does not install a loader's requirements. To do so:")
            lines += [_pip_install(*_REQUIREMENTS[file.name], "-r", str(file)) for file in listed]
        used = getattr(sys.modules.get("transformers"), "__version__", _TRANSFORMERS)
        if used != _TRANSFORMERS and not any(_PINS_TRANSFORMERS.search(file.read_bytes()) for file in listed):
            lines.append(
                f"tt-xla runs its loaders with transformers {_TRANSFORMERS}, and this is {used}. To match:"
            )
            lines.append(_pip_install(f"transformers=={_TRANSFORMERS}"))
        raise InputError("\n".join(lines)) from cause


def _pip_install(*arguments: str) -> str:
    return f"  {shlex.join([sys.executable, '-m', 'pip', 'install', *arguments])}"


def _class_with(method: str, module: ModuleType) -> Any:
    """Returns the loader's class that has a method. Prefill often has a class of its own."""
    own = [
        one for one in vars(module).values() if isinstance(one, type) and one.__module__ == module.__name__
    ]
    for kind in (getattr(module, LOADER_CLASS), *own):
        if hasattr(kind, method):
            return kind
    advice = "" if method == "load_inputs" else ": leave out --phase"
    raise InputError(f"this loader has no {method}(){advice}")


def _variant(kind: Any, wanted: str | None) -> Any:
    """Returns the member of the loader's enum that has this value. None stands for the default."""
    if wanted is None:
        return None
    variants = {str(one): one for one in kind.query_available_variants()}
    if wanted not in variants:
        listed = f"It has: {', '.join(variants)}" if variants else "It has none: leave out --variant."
        raise InputError(f"{kind.__name__} has no variant {wanted!r}. {listed}")
    return variants[wanted]
