"""The tt front end as the command sees it: whether it is installed, and what it adds to the keys."""

import importlib.util
import os
from pathlib import Path

from ttchop.deps.files import content_digest
from ttchop.deps.installed import package_file
from ttchop.errors import ToolError
from ttchop.frontends.interface import FrontEnd
from ttchop.records.targets import Target, target_info
from ttchop.targets.resolve import has_card
from ttchop_cache import Store, key_of

_PACKAGES = ("tt_torch", "torch_plugin_tt")
_TRIAL = """
import os
os.environ["PJRT_DEVICE"] = "TT"  # or tt_torch would complain that the CPU is open
import torch_plugin_tt
assert "tt" in torch.compiler.list_backends(), "tt_torch registers no backend named tt"
"""


class Tenstorrent(FrontEnd):
    """Exports with the decompositions and composites of Tenstorrent's own stack."""

    exporter = "ttchop.frontends.tt.worker"
    trial = _TRIAL

    def check_installed(self) -> None:
        if absent := [name for name in _PACKAGES if not _package_folder(name)]:
            raise ToolError(
                f"--front-end tt needs Tenstorrent's own stack, and {absent[0]} is not installed. It comes"
                " with pjrt-plugin-tt, as tt-xla's guide says. --front-end dynamo does without it."
            )

    def is_preferred(self, target: Target) -> bool:
        # An export runs on this machine, so it cannot open the cards of a cluster.
        asked_for = target_info(target.stands_for) if target.stands_for else target.info
        on_card = asked_for.uses_cards and target.plugin is not None and has_card()
        return on_card and all(map(_package_folder, _PACKAGES))

    def parts(self, store: Store) -> dict[str, str]:
        """Returns a digest of the packages' sources, as a build from source keeps its version."""
        digests = {
            str(path.relative_to(folder.parent)): content_digest(str(path), store)
            for folder in filter(None, map(_package_folder, _PACKAGES))
            for path in folder.rglob("*.py")
        }
        return {"tt_torch": key_of(digests)}


def _package_folder(package: str) -> Path | None:
    # A build from source is installed in editable mode, where only its import hook knows the folder.
    found = package_file(os.path.join(package, "__init__.py"))
    if found is None and (spec := importlib.util.find_spec(package)):
        found = spec.origin
    return Path(found).parent if found else None


FRONT_END = Tenstorrent()
