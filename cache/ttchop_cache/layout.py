"""Creates a store's folder, and checks its format and its file system."""

import os
import re
from collections.abc import Callable

from ttchop_cache import files, usage
from ttchop_cache.errors import StoreError

FORMAT = 1
FORMAT_FILE = "FORMAT"
FORMAT_TEXT = f"ttchop store {FORMAT}\ndigest xxh3-128\n".encode()

_NETWORK = ("nfs", "cifs", "smb", "afs", "ceph", "lustre", "gpfs", "beegfs", "wekafs", "9p")
_NETWORK_FUSE = ("fuse.sshfs", "fuse.glusterfs", "fuse.s3fs", "fuse.gcsfuse", "fuse.rclone", "fuse.ceph")


def prepare(root: str, warn: Callable[[str], None]) -> None:
    """Makes the store if need be. One of a newer format is refused before anything is written."""
    marker = files.read(f"{root}/{FORMAT_FILE}")
    found = re.match(rb"ttchop store (\d+)\n", marker or b"")
    if found and int(found[1]) > FORMAT:
        raise StoreError(
            f"the store at {root} has format {int(found[1])}, and this ttchop reads format {FORMAT}. "
            "Upgrade ttchop, or set TTCHOP_CACHE_DIR to another folder."
        )
    if not found:
        os.makedirs(root, 0o700, exist_ok=True)
        if not os.listdir(root) and os.stat(root).st_uid == os.getuid():
            os.chmod(root, 0o700)
        for folder in ("locks", "leases"):  # reads and gc need them, also once the disk is full
            os.makedirs(f"{root}/{folder}", 0o700, exist_ok=True)
        if not os.path.exists(f"{root}/usage"):
            usage.record(root, size=0, limit=0)
        files.write(root, f"{root}/{FORMAT_FILE}", FORMAT_TEXT)
    kind = file_system(os.path.realpath(root), os.fsdecode(files.read("/proc/self/mounts") or b""))
    if kind.startswith(_NETWORK + _NETWORK_FUSE):
        warn(
            f"the store at {root} is on a network file system ({kind}), where its locks may not hold. "
            "Set TTCHOP_CACHE_DIR to a local disk, and share results with --remote-cache."
        )


def file_system(path: str, mounts: str) -> str:
    """Returns the type of the file system that holds `path`, given the text of /proc/self/mounts."""
    longest, kind = -1, ""
    for fields in (line.split(" ") for line in mounts.split("\n") if line):
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[1]).rstrip("/")
        if f"{path}/".startswith(f"{point}/") and len(point) >= longest:
            longest, kind = len(point), fields[2]
    return kind
