"""Numbered items whose right content anyone can work out, so that any read can be judged."""

import multiprocessing
import os
import random
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from ttchop_cache import digest

FORK = multiprocessing.get_context("fork")
BLOB_SIZE = 20_000


def content(number):
    return random.Random(number).randbytes(BLOB_SIZE)


def value(number):
    return f"value\n{number}\n".encode() * 40


def put(store, number, **options):
    store.put("test", str(number), value(number), [store.put_blob(content(number))], **options)


def has(store, number):
    """Whether the entry is a hit. One that is must be right, and so must its blob."""
    found = store.get("test", str(number))
    if found is not None:
        assert found == value(number)
        assert store.get_blob(digest(content(number))) == content(number)
    return found is not None


def hits(store, count):
    return [number for number in range(count) if has(store, number)]


def save(store, number, tag=None):
    store.save_run(f"run-{number}", value(number), [store.put_blob(content(number))], f"label {number}")
    if tag:
        store.set_tag(tag, f"run-{number}")


def blob_path(store, number):
    name = digest(content(number))
    return store.root / "blobs" / name[:2] / name


def database(store):
    (path,) = store.root.glob("index/*/cache.db")
    return path


def sql(store, statement, *values):
    with closing(sqlite3.connect(database(store), isolation_level=None)) as connection:
        return connection.execute(statement, values).fetchall()


def age(store, seconds=3600):
    """Make everything that is in the store now this much older."""
    sql(store, "UPDATE Cache SET access_time = access_time - ?", seconds)
    now = time.time()
    for path in store.root.rglob("*"):
        os.utime(path, (now, path.stat().st_mtime - seconds))


def snapshot(folder):
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def start(function, *args):
    process = FORK.Process(target=function, args=args, daemon=True)
    process.start()
    return process


def finish(*processes):
    """Their exit codes."""
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def verdicts(store):
    """How many the index holds, also while a build makes it."""
    with suppress(ValueError, sqlite3.OperationalError):
        return sql(store, "SELECT count(*) FROM Cache WHERE key LIKE 'entry/verdict/%'")[0][0]
    return 0
