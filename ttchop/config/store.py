"""Where the store is, by flags, the environment and ttchop.toml."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ttchop.errors import InputError
from ttchop.records.options import CONFIG_FILE
from ttchop_cache import DEFAULT_MAX_SIZE, Store, parse_size

if TYPE_CHECKING:
    from ttchop.config.toml import Config

_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def open_store(cache_dir: Path | None = None, remote: str | None = None, read_only: bool = False) -> Store:
    """Arguments win over the environment, but either can make the shared cache read-only.

    An empty `remote` means no shared cache.
    """
    root = Path(os.path.expanduser(cache_dir or os.environ.get("TTCHOP_CACHE_DIR") or _default_root()))
    if os.path.lexists(root) and not os.path.isdir(root):
        raise InputError(f"the store's folder {root} is not a folder")
    try:
        return Store(
            root,
            os.environ.get("TTCHOP_REMOTE_CACHE") if remote is None else remote,
            read_only=_read_only() or read_only,
            max_size=_max_size(),
            kernel_dir=os.path.expanduser(os.environ.get("TTCHOP_KERNEL_DIR", "")),
        )
    except ValueError as error:
        raise InputError(str(error)) from None


def config_here() -> "Config | None":
    if not os.path.isfile(CONFIG_FILE):
        return None
    from ttchop.config.toml import load_config

    return load_config(Path(CONFIG_FILE))


def chosen_remote(flag: str | None, config: "Callable[[], Config | None]" = config_here) -> str | None:
    """The shared cache of the flag, else of the environment, else of ttchop.toml, which is read only then."""
    remote = os.environ.get("TTCHOP_REMOTE_CACHE") if flag is None else flag
    return found.remote_cache if remote is None and (found := config()) else remote


def _default_root() -> str:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return os.path.join(home if os.path.isabs(home) else "~/.cache", "ttchop")


def _read_only() -> bool:
    # A typo must not turn a reader into a writer.
    text = os.environ.get("TTCHOP_REMOTE_READ_ONLY", "")
    if text.lower() not in _YES + _NO:
        raise InputError(f"TTCHOP_REMOTE_READ_ONLY is {text!r}: set it to 1 or 0")
    return text.lower() in _YES


def _max_size() -> int:
    text = os.environ.get("TTCHOP_CACHE_MAX_SIZE")
    try:
        return parse_size(text) if text else DEFAULT_MAX_SIZE
    except ValueError as error:
        raise InputError(f"TTCHOP_CACHE_MAX_SIZE: {error}") from None
