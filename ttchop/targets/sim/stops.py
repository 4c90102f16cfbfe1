"""Explains why a program that the mock took did not get through the simulator."""

import re
import signal

from ttchop.records.kinds import KINDS
from ttchop.records.machines import ONE_CHIP, Mesh
from ttchop.targets.runner import MachineFaultError
from ttchop.targets.wheel.messages import Stopped
from ttchop.targets.wheel.stops import cause_of, where

_SIMULATOR_ERROR = re.compile(r"ERROR: (\w+): .*")
_GAPS = (
    "UnimplementedFunctionality",
    "UnsupportedFunctionality",
    "UntestedFunctionality",
    "MissingSpecification",
)
_COMPLAINTS = ("UndefinedBehavior", "UnpredictableValueUsed", "NonContractualBehavior")
_OF_THE_MACHINE = ("SystemError", "ConfigurationError")


def explain(stopped: Stopped, output: str, mesh: Mesh = ONE_CHIP) -> tuple[str, bool]:
    """Returns the reason in one line, and whether it may be stored. Raises MachineFaultError."""
    found, at = cause_of(stopped, output), where(stopped)
    if reason := simulator_error(output, at):
        return reason, True
    if mesh == ONE_CHIP:
        what = "the plugin's runtime took it, and the ttnn wheel's does not"
    elif KINDS[found.kind].lacks_memory:
        what = "it fits the machine, but the one chip that simulates all of them runs out of memory"
    else:
        what = "the mock of the machine took it, and the chip that simulates it does not"
    return f"{what}{at}: {found.message}", found.reusable


def check_processor(exit_code: int | None) -> None:
    """Raises MachineFaultError if a process that held the simulator died of an illegal instruction."""
    if exit_code == -signal.SIGILL:
        raise MachineFaultError(
            "the simulator died of an illegal instruction (SIGILL). Its release needs a processor with AVX2"
            " (x86-64-v3): see whether /proc/cpuinfo lists avx2. Give a virtual machine the host's type of"
            " processor, or use another machine."
        )


def simulator_error(output: str, at: str = "") -> str | None:
    """Explains the error with which the simulator ended, if `output` has one. Raises MachineFaultError."""
    error = _SIMULATOR_ERROR.search(output)
    if error is None:
        return None
    if error[1] in _OF_THE_MACHINE:
        raise MachineFaultError(f"this machine failed while simulating: {error[0]}")
    if error[1] in _COMPLAINTS:
        return f"the simulator objects to a kernel{at}, which a card may survive: {error[0]}"
    return f"the simulator {'lacks what a kernel needs' if error[1] in _GAPS else 'failed'}{at}: {error[0]}"
