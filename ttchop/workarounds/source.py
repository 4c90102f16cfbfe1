"""Writes a candidate as Python source. A trial runs this very text, and workaround.py holds it.

A candidate may come from a stranger's run, so it gives the source only checked names and literals.
"""

import re
from pathlib import Path

from ttchop.records.workaround import Candidate
from ttchop.workarounds.methods import METHODS
from ttchop_cache.digests import Digest, digest

_OP = re.compile(r"_?[a-z]\w*\.[A-Za-z]\w*", re.ASCII)
_WORD = re.compile(r"[a-z]\w*", re.ASCII)
_DOCSTRING = re.compile(r'\A""".*?"""\n+', re.S)
_IMPORTS = re.compile(r"\A(?:(?:import|from) .*\n+)*")

# Autograd's key is the first that a call meets, however Python spells it, in eager mode and under dynamo.
_REGISTER = '''

OP = torch.ops.aten.{op}
_KERNELS = torch.library.Library("aten", "IMPL")


def apply(model: Any) -> Any:
    """Has every call of OP on the XLA device go through `rewrite`. Calls on the CPU stay as they are."""
    original = torch.library.get_kernel(OP, "AutogradXLA")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = rewrite(OP, *args, **kwargs)
        return original.call_boxed(keys, *args, **kwargs) if result is NotImplemented else result

    _KERNELS.impl(OP, kernel, "AutogradXLA", with_keyset=True, allow_override=True)
    return model
'''


def source_of(candidate: Candidate) -> str | None:
    """Returns the code of a candidate, which defines `apply(model)`, or None if it is not one of ours."""
    method = METHODS.get(candidate.method)
    if method is None:
        return None
    code = _DOCSTRING.sub(
        "", Path(__file__).with_name("worker").joinpath(f"{candidate.method}.py").read_text()
    )
    if method.changes == "the compiler":
        return _with_constant(code, "OPTIONS", {name: str(one) for name, one in candidate.settings.items()})
    for name, value in candidate.settings.items():
        if not _WORD.fullmatch(name.lower()) or not (isinstance(value, int) or _WORD.fullmatch(value)):
            return None
        code = _with_constant(code, name, value)
    if method.changes == "the model":
        return code
    if not _OP.fullmatch(candidate.op):
        return None
    if "\nimport torch\n" not in code:
        code = _IMPORTS.sub(lambda found: f"{found[0].rstrip()}\n\nimport torch\n\n\n", code)
    return code + _REGISTER.format(op=candidate.op)


def source_digest(candidate: Candidate) -> Digest:
    """Returns what identifies a candidate's code, as this release writes it."""
    return digest((source_of(candidate) or "").encode())


def _with_constant(code: str, name: str, value: object) -> str:
    return re.sub(rf"^{name} = .*$", lambda _: f"{name} = {value!a}", code, flags=re.M)
