"""How the store fails."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class StoreError(Exception):
    """The store cannot do the job. The message is complete, and says what to do."""


def no_room(folder: object, reason: object) -> StoreError:
    return StoreError(
        f"cannot write to {folder}: the disk is full ({reason}). "
        "Free some space, run `ttchop cache gc --max-size SIZE`, or set TTCHOP_CACHE_DIR to another disk."
    )


@contextmanager
def explained(folder: object) -> Iterator[None]:
    """Turn the system's errors into StoreError."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise no_room(folder, error.strerror) from error
        raise StoreError(f"cannot use the store at {folder}: {error}") from error
