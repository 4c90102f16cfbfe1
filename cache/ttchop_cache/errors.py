"""The store's one exception, and the conversion of system errors into it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class StoreError(Exception):
    """The store cannot do the job. The message is complete, and says what to do."""


def disk_full_error(folder: object, reason: object) -> StoreError:
    return StoreError(
        f"cannot write to {folder}: the disk is full ({reason}). "
        "Free some space, run `ttchop cache gc --max-size SIZE`, or set TTCHOP_CACHE_DIR to another disk."
    )


@contextmanager
def as_store_error(folder: object) -> Iterator[None]:
    """Turns an OSError in the block into a StoreError that names `folder`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise disk_full_error(folder, error.strerror) from error
        raise StoreError(f"cannot use the store at {folder}: {error}") from error
