"""Rewrites the custom calls for paged caches into the form that libtt reads.

tt-xla gives their settings as text in frontend attributes. libtt wants them typed in the backend config, and
wants a write to say that its result is its operand.
"""

import re

_CALL = re.compile(r"(stablehlo\.custom_call @tt\.(paged|chunked)_(\w+)\([^()]*\) \{)(.*)(\} : \()")
_SETTING = re.compile(r'(\w+) = "([^"]*)"')
_ALIAS = (
    "output_operand_aliases = [#stablehlo.output_operand_alias<"
    "output_tuple_indices = [], operand_index = 0, operand_tuple_indices = []>]"
)
_VERSION = "api_version = 0 : i32"


def for_libtt(text: str) -> str:
    """Returns a program with those calls rewritten, line for line."""
    return _CALL.sub(lambda call: call[1] + _attributes(call[3], call[4]) + call[5], text)


def _attributes(name: str, given: str) -> str:
    if name.endswith("_cache"):
        return given if "output_operand_aliases" in given else f"{given}, {_ALIAS}"
    if not name.startswith("scaled_dot_product_attention"):
        return given
    # An empty config would be dropped, and libtt refuses a call without one.
    settings = {"is_causal": "True"} | dict(_SETTING.findall(given))
    config = ", ".join(f"{key} = {_typed(key, value)}" for key, value in settings.items())
    return given.replace(_VERSION, f"api_version = 4 : i32, backend_config = {{{config}}}")


def _typed(key: str, value: str) -> str:
    if key == "scale":
        return f"{float(value):.9e} : f32"
    return f"{value} : ui32" if value.isdigit() else value.lower()
