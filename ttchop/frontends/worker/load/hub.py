"""The recipe of a transformers model, from the Hugging Face hub or from a folder."""

import copy
import functools
import importlib
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from ttchop.errors import InputError, ToolError
from ttchop.frontends.worker.load.arguments import Arguments
from ttchop.frontends.worker.load.experts import check_backend, set_backend
from ttchop.frontends.worker.load.host_room import HostRoom
from ttchop.frontends.worker.load.hub_inputs import InputsFromConfig, decode_step
from ttchop.frontends.worker.load.layers import check_in_checkpoint, keep_layers
from ttchop.frontends.worker.load.model_and_inputs import cast_floats, float_type
from ttchop.frontends.worker.load.quantized import unpacking
from ttchop.frontends.worker.load.recipe import Recipe
from ttchop.frontends.worker.load.user_file import load_function, user_code
from ttchop.records.options import HUB_CONFIG, HUB_PREFIX, ModelSpec

# What every such model imports, and a resident can import ahead.
COMMON_IMPORTS = ["import transformers.modeling_utils", "import transformers.models.auto.modeling_auto"]


def hub_recipe(spec: ModelSpec) -> Recipe:
    """Reads a model's config, and chooses its class and its inputs. The weights come with the load."""
    name, options = spec.hub_model, spec.options
    assert name
    if options.variant is not None:
        raise InputError(f"--variant is for a tt-forge-models loader, not for {HUB_PREFIX}{name}")
    arguments, dtype = Arguments(options.args), float_type(options.dtype or "bfloat16")
    with user_code("importing transformers"):
        importlib.import_module("transformers")
    commit = None if os.path.isabs(name) else _commit(name, arguments.text("revision") or "main")
    place = {"revision": commit, "trust_remote_code": options.trust_remote_code}
    config = _config(name, place)
    _forbid_hub_kernels(config)
    with user_code("finding the model's class"):
        kind = _model_class(name, config, arguments.text("architecture"), place)
    unpacked, whole = unpacking(config), copy.deepcopy(config)
    if (layers := arguments.integer("layers")) is not None:
        keep_layers(config, layers)
    check_backend(experts := arguments.text("experts"))
    if spec.inputs and options.phase:
        raise InputError("--phase chooses the inputs, so it does not go with inputs of your own")
    own = arguments.bind_all(load_function(spec.inputs)) if spec.inputs else None
    parts = own or [arguments.bind(part) for part in InputsFromConfig(kind, config).parts(options.phase)]
    arguments.check_all_taken(kind.__name__)

    @functools.cache
    def from_pretrained() -> Any:
        if not options.no_weights:  # these come before any download
            outline = _on_meta(kind, config, dtype)
            if layers:
                check_in_checkpoint(outline, _on_meta(kind, whole, dtype))
            if outline:
                HostRoom(options).check_weights(outline)
        try:
            model = kind.from_pretrained(name, config=config, dtype=dtype, **place, **unpacked)
        except OSError as error:
            advice = "With --no-weights, the config alone will do."
            raise InputError(f"the weights of {name} cannot be loaded: {error}\n{advice}") from None
        set_backend(model, experts)
        return model

    def get_inputs() -> Any:
        inputs = own[0]() if own else {name: value for part in parts for name, value in part().items()}
        if options.phase == "decode":
            return decode_step(from_pretrained(), inputs["input_ids"])
        return cast_floats(inputs, dtype)

    versions = {HUB_PREFIX + name: commit} if commit else {}
    return Recipe(from_pretrained, get_inputs, moved_with_to=True, versions=versions)


@contextmanager
def blaming_made_inputs(spec: ModelSpec) -> Iterator[None]:
    """Adds to an error of the forward pass how to change the inputs, if ttchop made them."""
    try:
        yield
    except InputError as error:
        if not spec.hub_model or spec.inputs:
            raise
        raise InputError(
            f"{error}\nThese inputs were made from the config. If the model needs others, change their sizes "
            "with --arg, or give your own with --inputs-path FILE.py::FUNCTION."
        ) from error.__cause__


@contextmanager
def naming_packages() -> Iterator[None]:
    """Turns an import that failed into an error that says what to install."""
    try:
        yield
    except InputError as error:
        if not isinstance(cause := error.__cause__, ImportError):
            raise
        command = shlex.join([sys.executable, "-m", "pip", "install", "ttchop[hf]"])
        said = " ".join(str(cause).split())
        raise InputError(
            f"this model needs a package that is missing: {said}\nFor transformers and timm:\n  {command}"
        ) from cause


def _on_meta(kind: Any, config: Any, dtype: Any) -> Any:
    """Returns the model without values, or None if it cannot be made so."""
    with suppress(Exception), torch.random.fork_rng(devices=()), torch.device("meta"):
        return kind._from_config(copy.deepcopy(config), dtype=dtype)
    return None


def _commit(name: str, revision: str) -> str:
    """Returns the commit that a revision names now, so that the config and the weights are of one."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HFValidationError

    try:
        return Path(hf_hub_download(name, HUB_CONFIG, revision=revision)).parent.name
    except Exception as error:
        answers = (getattr(one, "response", None) for one in (error, error.__cause__))
        refused = any(answer is not None and answer.status_code in (401, 403, 404) for answer in answers)
        said = " ".join(str(error).split())
        if refused or isinstance(error, HFValidationError):
            raise InputError(
                f"the hub has no {HUB_CONFIG} of {name} at {revision} for you. Check the name, and for a "
                f"gated or private model run `hf auth login`. A folder is {HUB_PREFIX}./FOLDER.\n{said}"
            ) from None
        raise ToolError(f"the {HUB_CONFIG} of {name} could not be downloaded: {said}") from None


def _config(name: str, place: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    with user_code(f"reading {HUB_CONFIG}"):
        try:
            return AutoConfig.from_pretrained(name, **place)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise InputError(_needs_trust(name)) from None
            raise InputError(f"transformers cannot read the {HUB_CONFIG} of {name}: {error}") from None


def _forbid_hub_kernels(config: Any) -> None:
    """Keeps transformers from fetching kernels. They are remote code too, and none is for this device."""
    os.environ["USE_HUB_KERNELS"] = "NO"
    if config._attn_implementation not in ("eager", "sdpa"):  # a config can name a kernel's repository
        config._attn_implementation = None  # the parts of the config get it too


def _needs_trust(name: str) -> str:
    return (
        f"{name} brings Python code of its own, which has not been run. To run it, give --trust-remote-code."
    )


def _model_class(name: str, config: Any, architecture: str | None, place: dict[str, Any]) -> Any:
    """Returns the class that `architecture` names, else the config's, else the bare model."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    wanted = architecture or next(iter(config.architectures or ()), "AutoModel")
    own_classes = getattr(config, "auto_map", None) or {}
    own = next(
        (code for auto, code in own_classes.items() if wanted in (auto, str(code).split(".")[-1])), None
    )
    if own and place["trust_remote_code"]:
        return get_class_from_dynamic_module(own, name, revision=place["revision"])
    kind = getattr(transformers, wanted, None)
    if mapping := getattr(kind, "_model_mapping", None):  # an Auto class
        kind = mapping.get(type(config), None)
        kind = kind[0] if isinstance(kind, tuple) else kind
    if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
        return kind
    if own:
        raise InputError(_needs_trust(name))
    raise InputError(
        f"transformers {transformers.__version__} has no {wanted} for the model type {config.model_type}. "
        "Name a class that it has, as in --arg architecture=AutoModel."
    )
