"""Opens the store, and chooses its shared cache, from flags, the environment and ttchop.toml."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ttchop.config.switches import switch
from ttchop.config.toml import config_here
from ttchop.errors import InputError
from ttchop_cache import DEFAULT_MAX_SIZE, Store, parse_size

if TYPE_CHECKING:
    from ttchop_cache.gate import Gate


def open_store(
    cache_dir: Path | None = None,
    remote: str | None = None,
    read_only: bool = False,
    *,
    use_config: bool = False,
) -> Store:
    """Opens the store. What an argument leaves open comes from the environment.

    An empty `remote` means no shared cache. With `use_config`, ./ttchop.toml has a say in the shared cache.
    """
    root = Path(os.path.expanduser(cache_dir or os.environ.get("TTCHOP_CACHE_DIR") or _default_root()))
    if os.path.lexists(root) and not os.path.isdir(root):
        raise InputError(f"the store's folder {root} is not a folder")
    remote, read_only = _choose_shared_cache(remote, read_only, use_config)
    try:
        return Store(
            root,
            remote,
            read_only=read_only,
            max_size=_max_size(),
            kernel_dir=os.path.expanduser(os.environ.get("TTCHOP_KERNEL_DIR", "")),
            gate=_gate,
        )
    except ValueError as error:
        raise InputError(str(error)) from None


def _gate() -> "Gate":
    from ttchop.privacy import gate  # here, as only an upload needs it

    return gate


def _choose_shared_cache(remote: str | None, read_only: bool, use_config: bool) -> tuple[str | None, bool]:
    """Returns the shared cache's address, and whether it is read-only.

    The address is the caller's, else the environment's, else that of ./ttchop.toml. Any of the three can
    make it read-only, and none can undo that. The file is read only if it could change the answer.
    """
    if remote is None:
        remote = os.environ.get("TTCHOP_REMOTE_CACHE")
    read_only = switch("TTCHOP_REMOTE_READ_ONLY") or read_only
    undecided = remote is None or (remote != "" and not read_only)
    if use_config and undecided and (config := config_here()):
        return config.remote_cache if remote is None else remote, read_only or config.remote_read_only
    return remote, read_only


def _default_root() -> str:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return os.path.join(home if os.path.isabs(home) else "~/.cache", "ttchop")


def _max_size() -> int:
    text = os.environ.get("TTCHOP_CACHE_MAX_SIZE")
    try:
        return parse_size(text) if text else DEFAULT_MAX_SIZE
    except ValueError as error:
        raise InputError(f"TTCHOP_CACHE_MAX_SIZE: {error}") from None
