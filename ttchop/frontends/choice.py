"""Which front end exports a model, and what that adds to the keys. Nothing of it is imported here."""

import importlib.util
import os
from pathlib import Path
from typing import Literal

from ttchop.deps.files import content_digest
from ttchop.deps.installed import package_file
from ttchop.errors import ToolError
from ttchop.records.options import ModelSpec
from ttchop.records.targets import Target
from ttchop.targets.resolve import has_card
from ttchop_cache import Store, key_of

Name = Literal["torch-xla", "tt", "ir"]
_PACKAGES = ("tt_torch", "torch_plugin_tt")


def choose(spec: ModelSpec, target: Target) -> Name:
    wanted = spec.options.front_end
    if spec.ir:
        return "ir"
    if wanted == "auto":
        on_card = target.name == "device" and target.plugin and has_card()  # a cluster's are of no use
        return "tt" if on_card and all(map(_folder, _PACKAGES)) else "torch-xla"
    if wanted == "tt" and (absent := [name for name in _PACKAGES if not _folder(name)]):
        raise ToolError(
            f"--front-end tt needs Tenstorrent's own stack, and {absent[0]} is not installed. It comes with"
            " pjrt-plugin-tt, as tt-xla's guide says. --front-end torch-xla does without it."
        )
    return wanted


def toolchain_parts(name: Name, store: Store) -> dict[str, str]:
    """By content, as a build from source keeps its version."""
    if name != "tt":
        return {}
    folders = filter(None, map(_folder, _PACKAGES))
    files = {str(path.relative_to(one.parent)): str(path) for one in folders for path in one.rglob("*.py")}
    return {"tt_torch": key_of({shown: content_digest(path, store) for shown, path in files.items()})}


def build_parts(spec: ModelSpec, target: Target, store: Store) -> dict[str, str]:
    """The plugin and the compile options are in a build's key in any case."""
    name = choose(spec, target)
    parts = {"front end": name} | toolchain_parts(name, store)
    return {f"toolchain {part}": value for part, value in parts.items()}


def module_parts(name: Name, spec: ModelSpec, target: Target, store: Store) -> dict[str, str]:
    parts: dict[str, str] = {"front end": name}
    if name == "ir":
        parts["harness"] = str(bool(target.harness))  # only with it is TTIR a program
    if name == "tt":
        parts |= toolchain_parts(name, store) | target.parts
        parts["target"] = f"{target.name} {target.arch}"
        parts["compile options"] = repr(sorted(spec.options.compile_options.items()))
    return parts


def borrowed(spec: ModelSpec, target: Target) -> Target | None:
    """The target, if an export opens it. Without a plugin, the tt front end traces on the CPU."""
    return target if target.plugin and choose(spec, target) == "tt" else None


def _folder(package: str) -> Path | None:
    # A build from source is installed in editable mode, where only its import hook knows the folder.
    found = package_file(os.path.join(package, "__init__.py"))
    if found is None and (spec := importlib.util.find_spec(package)):
        found = spec.origin
    return Path(found).parent if found else None
