"""How the end of an export's process is judged: as the model's fault, or as the machine's."""

import ctypes
import errno
import os
import signal
import sys

import pytest

from ttchop.errors import ToolError
from ttchop.frontends.messages import Exported
from ttchop.frontends.worker.serving import export_in_subprocess
from ttchop.records.export import Export


def raising(error):
    def work():
        raise error

    return work


def dying(number, last_words=""):
    def work():
        os.write(sys.__stderr__.fileno(), last_words.encode())
        signal.signal(number, signal.SIG_DFL)
        ctypes.CDLL(None)["raise"](number)

    return work


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ToolError("the host ran out of memory"), "the host ran out of memory"),
        (ToolError("no room for \udcff"), "no room for \\udcff"),
        (MemoryError(), "this machine is out of memory"),
        (OSError(errno.ENOSPC, "No space left on device"), "[Errno 28] No space left on device"),
    ],
)
def test_a_fault_of_the_machine_is_passed_on_without_a_traceback(tmp_path, error, message):
    with pytest.raises(ToolError) as raised:
        export_in_subprocess(raising(error), tmp_path, 300)
    assert str(raised.value) == message


def test_a_bug_keeps_its_traceback(tmp_path):
    with pytest.raises(ToolError, match=r"(?s)a fault in ttchop's export:\nTraceback.*FileNotFoundError"):
        export_in_subprocess(raising(FileNotFoundError(errno.ENOENT, "gone")), tmp_path, 300)


@pytest.mark.parametrize(
    ("number", "name"),
    [(signal.SIGHUP, "SIGHUP"), (signal.SIGXFSZ, "SIGXFSZ"), (signal.SIGRTMIN + 3, signal.SIGRTMIN + 3)],
)
def test_a_signal_from_outside_is_no_verdict(tmp_path, number, name):
    with pytest.raises(ToolError, match=rf"an export was killed \(signal {name}\)"):
        export_in_subprocess(dying(number), tmp_path, 300)


@pytest.mark.parametrize("words", ["terminate called: std::bad_alloc", "write: No space left on device"])
def test_a_crash_for_want_of_memory_or_disk_is_no_verdict(tmp_path, words):
    with pytest.raises(ToolError, match=f"this machine failed .* SIGABRT: {words}"):
        export_in_subprocess(dying(signal.SIGABRT, words), tmp_path, 300)


def test_a_crash_that_recurs_is_the_error_of_the_export(tmp_path):
    made = export_in_subprocess(dying(signal.SIGSEGV, "F1 op.cc:1] Check failed: ok"), tmp_path, 300)
    assert made.export.error.message == "the export died of signal SIGSEGV: Check failed: ok"
    assert made.export.reads is None  # so it is not stored


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGUSR1])
def test_a_death_that_does_not_recur_costs_nothing(tmp_path, number):
    def work():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            dying(number)()
        return Exported(Export(notes=("done",)))

    assert export_in_subprocess(work, tmp_path, 300).export == Export(notes=("done",))
