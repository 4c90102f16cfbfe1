"""Cuts a transformers config down to its first layers, as `--arg layers` asks."""

import re
from collections.abc import Iterator
from typing import Any

from ttchop.errors import InputError

_COUNT = re.compile(r"(num_|n_)?(hidden_|encoder_|decoder_|global_)?(layers|layer)|depth")
# Any other list may be as long as the model is deep by chance.
_BY_LAYER = re.compile(r"layer|block|_pattern|intermediate_size|_heads|_window|_multipliers")


def keep_layers(config: Any, wanted: int) -> None:
    """Leaves each of a model's stacks with at most `wanted` layers. Raises InputError if none has as many."""
    stacks = [(part, counts) for part in _parts(config) if (counts := _counts(part))]
    if not stacks:
        raise InputError(
            f"--arg layers is for a stack of layers, and a {config.model_type} config names none"
        )
    deepest = max(max(counts.values()) for _, counts in stacks)
    if not 1 <= wanted <= deepest:
        raise InputError(f"--arg layers must be from 1 to the {deepest} of this model, not {wanted}")
    for part, counts in stacks:
        longer = {name: count for name, count in counts.items() if count > wanted}
        for name, value in list(vars(part).items()):
            if name in longer:
                setattr(part, name, wanted)
            elif _is_sequence(name, value) and len(value) in longer.values():
                setattr(part, name, value[:wanted])
        if any(getattr(part, name) != wanted for name in longer):
            raise InputError(f"--arg layers cannot cut a {part.model_type}, whose config derives its depth")
        if longer and (shared := getattr(part, "num_kv_shared_layers", None)):  # these are the last ones
            part.num_kv_shared_layers = max(0, shared - (max(longer.values()) - wanted))


def check_in_checkpoint(cut: Any, whole: Any) -> None:
    """Raises InputError unless the whole model has each weight of the cut one, which would else be random.

    Either is None if it could not be made on the meta device.
    """
    advice = "Use --no-weights with it."
    if cut is None or whole is None:
        raise InputError(f"ttchop cannot tell whether the checkpoint suits --arg layers. {advice}")
    shapes = {name: weight.shape for name, weight in whole.state_dict().items()}
    for name, weight in cut.state_dict().items():
        if shapes.get(name) != weight.shape:
            raise InputError(
                f"with --arg layers, the model needs a {name} that its checkpoint lacks. {advice}"
            )


def _parts(config: Any) -> Iterator[Any]:
    """Yields a config and all that it holds, such as those of its towers."""
    yield config
    for value in vars(config).values():
        if hasattr(value, "sub_configs"):
            yield from _parts(value)


def _counts(config: Any) -> dict[str, int]:
    """Returns the number of layers in each stack, by its setting. The stages of a Swin or ResNet are none."""
    if hasattr(config, "depths"):
        return {}
    names = ["num_hidden_layers", *filter(_COUNT.fullmatch, vars(config))]  # the first may be a property
    counts = {config.attribute_map.get(name, name): getattr(config, name, None) for name in names}
    return {name: count for name, count in counts.items() if type(count) is int and count > 0}


def _is_sequence(name: str, value: Any) -> bool:
    """Returns whether a setting could have an item for each layer."""
    if isinstance(value, str):
        return name.endswith("_pattern")
    return isinstance(value, list | tuple) and bool(_BY_LAYER.search(name))
