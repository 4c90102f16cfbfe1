"""Loads a quantized checkpoint as tt-xla does, or refuses it."""

from typing import Any

from ttchop.errors import InputError

_UNPACKED = "mxfp4"


def unpacking(config: Any, given: Any = None) -> dict[str, Any]:
    """Returns the keywords with which `from_pretrained` turns quantized weights into plain floats.

    `given` is the caller's own quantization_config. Raises InputError if the model would keep quantized
    layers, which are other modules than those that the config alone makes.
    """
    stored = (getattr(one, "quantization_config", None) for one in (config, config.get_text_config()))
    settings = given or next(filter(None, stored), None)
    if not settings:
        return {}
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    # The first checkpoints of bitsandbytes name no method.
    method = settings.get("quant_method", "bitsandbytes")
    method = getattr(method, "value", method)
    if method == _UNPACKED:
        from transformers import Mxfp4Config

        return {"quantization_config": Mxfp4Config(dequantize=True)}
    if given and settings.get("dequantize"):
        return {"quantization_config": given}
    raise InputError(
        f"this checkpoint is quantized with {method}, and ttchop unpacks only {_UNPACKED}, as tt-xla does. "
        "Use the checkpoint that it was made from. To narrow its weights on the chip, add "
        "--option experimental_weight_dtype=bfp_bf8."
    )
