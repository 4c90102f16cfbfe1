"""A shared cache's objects, in a folder or on S3. Only this file knows obstore."""

import os
import re
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import unquote

from ttchop_cache.errors import StoreError
from ttchop_cache.layout import FORMAT
from ttchop_cache.remote_io import TransferQueue

if TYPE_CHECKING:
    from obstore.store import LocalStore, S3Store

# Each format has a folder of its own, so releases of different formats can share a bucket.
_PREFIX = f"v{FORMAT}/"


def locate(text: str) -> str:
    """Returns a shared cache's address in its normal form: an absolute path, or s3://bucket/prefix."""
    if text.startswith("file:///"):
        address = os.path.abspath(unquote(text.removeprefix("file://")))
    elif re.fullmatch(r"s3://[\w.-]+(/[^?#]*)?", text, re.ASCII):
        address = text.rstrip("/")
    elif re.match(r"[\w+.-]+:/", text):
        # A URL can hold credentials before its host and in its query.
        shown = re.sub(r"//.*@|\?.*", lambda secret: "//" if secret[0][0] == "/" else "", text)
        raise ValueError(f"{shown} is not a shared cache: give a folder, or s3://bucket/prefix")
    else:
        address = os.path.abspath(os.path.expanduser(text))
    if find_spec("obstore") is None:
        raise StoreError("a shared cache needs obstore. Install it with: pip install 'ttchop[remote]'")
    return address


def advice(address: str, error: Exception) -> str:
    """Returns what may mend a fault of S3, as a sentence to follow it, or else ""."""
    if not address.startswith("s3://"):
        return ""
    if "AWS_PROFILE" in os.environ and "AWS_ACCESS_KEY_ID" not in os.environ:
        return (
            ". AWS_PROFILE is not read: set the variables of `aws configure export-credentials --format env`"
        )
    if "403 Forbidden" in str(error):
        return ". Without s3:ListBucket, S3 also gives that answer for an object that is absent"
    return ""


class Bucket:
    """Reads and writes a shared cache's objects. Any call can block, so make it in a job of `queue`."""

    def __init__(self, address: str, queue: TransferQueue, *, writable: bool) -> None:
        self._address = address
        self._queue = queue
        self._writable = writable

    @cached_property
    def _objects(self) -> "LocalStore | S3Store":
        from obstore.store import LocalStore, S3Store

        if not self._address.startswith("s3://"):
            if self._writable and not os.path.lexists(self._address):
                os.makedirs(self._address, exist_ok=True)
            if not os.path.isdir(self._address):
                raise StoreError("there is no such folder")
            return LocalStore(self._address)
        endpoints = (value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT"))
        return S3Store.from_url(
            self._address,
            client_options={
                "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
                "connect_timeout": timedelta(seconds=3),
                "timeout": timedelta(minutes=10),  # the queue decides how long a caller waits
            },
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=3)},
        )

    def get(self, name: str) -> bytes | None:
        with self._queue.transfer():
            try:
                answer = self._objects.get(_PREFIX + name)
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise StoreError("there is no such bucket") from error
                return None
        with self._queue.transfer(answer.meta["size"]):
            return bytes(answer.bytes())

    def size(self, name: str) -> int | None:
        with self._queue.transfer(), suppress(FileNotFoundError):
            return self._objects.head(_PREFIX + name)["size"]
        return None

    def put(self, name: str, data: bytes, *, replace: bool) -> bool:
        """Writes an object atomically. Returns False if it exists and `replace` is not set."""
        from obstore.exceptions import AlreadyExistsError

        with self._queue.transfer(), self._queue.transfer(len(data)), suppress(AlreadyExistsError):
            mode = "overwrite" if replace else "create"
            self._objects.put(_PREFIX + name, data, mode=mode, use_multipart=False)  # type: ignore[arg-type]
            return True
        return False

    def names(self, folder: str) -> list[str]:
        with self._queue.transfer():
            found = self._objects.list_with_delimiter(_PREFIX + folder)["objects"]
        return sorted(item["path"].rpartition("/")[2] for item in found)
