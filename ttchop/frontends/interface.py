"""The interface between a front end and the engine. It runs in the command, and imports no torch."""

from ttchop.records.targets import Target
from ttchop_cache import Store


class FrontEnd:
    """The code of one front end. It is FRONT_END in the module that records/front_ends.py names."""

    exporter = ""  # the module that the model's worker takes EXPORTER from. The module key covers it
    trial = ""  # Python source that `ttchop doctor` runs after importing torch-xla, to show that this loads

    def check_installed(self) -> None:
        """Raises ToolError if something that it needs, beyond torch and torch-xla, is missing."""

    def is_preferred(self, target: Target) -> bool:
        """Returns whether `auto` should choose this front end over the default one."""
        return False

    def parts(self, store: Store) -> dict[str, str]:
        """Returns the digests of what it exports with, beyond torch and torch-xla. They enter the keys."""
        return {}
