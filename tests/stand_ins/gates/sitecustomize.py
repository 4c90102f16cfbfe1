"""Installs the workers' side of tests/gates.py, in each process that has this folder on its path."""

import os
import sys
import time
from pathlib import Path


def pass_gate(folder):
    """Counts one arrival at a closed gate, and waits there unless it is among those that may pass."""
    try:
        allowed = int((folder / "closed").read_text())
    except FileNotFoundError:
        return
    with (folder / "arrivals").open("ab", buffering=0) as arrivals:
        arrivals.write(b".")
        number = arrivals.tell()
    while number > allowed and (folder / "closed").exists():
        time.sleep(0.01)


def gate_the_compiler():
    from ttchop.targets.pjrt.worker import client

    def open_device(real_open=client.open_device):
        device = real_open()

        def compile(*arguments, real_compile=device.compile):
            if folder := os.environ.get("TTCHOP_TEST_GATE"):
                pass_gate(Path(folder))
            return real_compile(*arguments)

        device.compile = compile
        return device

    client.open_device = open_device


def hang_marker():
    return os.environ.get("TTCHOP_TEST_HANG")


if {"ttchop.targets.pjrt.worker.main", "ttchop.targets.wheel.worker.main"} & set(sys.orig_argv):
    gate_the_compiler()
if {"ttchop", "ttchop.frontends.worker.main"} & set(sys.orig_argv):
    from hang_timer import timed_from, waiting_for

    from ttchop.workers.channel import Channel

    Channel.receive = timed_from(hang_marker, Channel.receive)
    Channel.wait = waiting_for(hang_marker, Channel.wait)
