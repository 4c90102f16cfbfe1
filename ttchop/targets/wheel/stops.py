"""Judges a program that did not get to its end on the wheel's mock card."""

import re

from msgspec.structs import replace

from ttchop.records.kinds import KINDS
from ttchop.records.targets import Target
from ttchop.records.verdict import Verdict
from ttchop.targets import libtt
from ttchop.targets.diagnose import Diagnosis, diagnose, machine_fault
from ttchop.targets.runner import MachineFaultError
from ttchop.targets.ttnn_wheel import LIBTT_VERSION
from ttchop.targets.wheel.messages import Stopped
from ttchop.workers.process import WorkerDiedError

# libtt's patches make its runtime take more than Tenstorrent's does in these ops, and in float16. Its
# compiler relies on that, so a refusal there may be a fault of neither stack alone.
_WIDENED = """argmax bitwise_not embedding layer_norm paged_scaled_dot_product_attention_decode rms_norm
    scaled_dot_product_attention_decode scatter sign sort topk"""
# A mock's links are those of one example, and its fabric is always a line. A machine may have others.
_FABRIC = re.compile(r"fabric|ethernet|\blinks?\b|forwarding|routing|topology", re.I)
_IDLE_CHIPS = "write_go_signal_to_unused_sub_grids"  # in the stack of a crash


def goes_with_wheel(target: Target) -> bool:
    """Returns whether the plugin is the release whose runtime is built from the wheel's sources."""
    return libtt.is_libtt(target) and LIBTT_VERSION in target.label.split()


def cause_of(stopped: Stopped, output: str) -> Diagnosis:
    """Classifies a stop. Raises MachineFaultError if the machine is at fault."""
    death = None if stopped.exit_code is None else WorkerDiedError(stopped.exit_code)
    if death and death.killed:
        raise MachineFaultError(f"the ttnn wheel was killed ({death}){where(stopped)}. Is memory short?")
    if fault := machine_fault(f"{output}\n{stopped.reason}"):
        raise MachineFaultError(f"this machine failed while the ttnn wheel ran: {fault}")
    return diagnose(output, f"it died of {death}" if death else stopped.reason, True, crashed=bool(death))


def where(stopped: Stopped) -> str:
    return f" at ttnn.{stopped.call}" if stopped.call else ""


def verdict_of(stopped: Stopped, output: str, target: Target) -> tuple[Verdict, bool]:
    """Returns the verdict, and whether it may be stored. It is a failure only if the program is at fault."""
    found = cause_of(stopped, output)
    verdict = found.verdict("compiled")
    if target.machine:  # no op is tested alone, so this is all the blame
        message = f"{verdict.message},{where(stopped)}" if stopped.call else verdict.message
        verdict = replace(verdict, message=message, first_bad_line=stopped.source_line)
    if KINDS[found.kind].lacks_memory:
        return verdict, found.reusable
    if stopped.exit_code and _IDLE_CHIPS in output:
        why = f"the ttnn wheel's mock crashes{where(stopped)}, as on any call that leaves some chips idle"
        return _undecided(verdict, why), found.reusable
    # Anything but the runtime's own assertion may come from the way in which the script calls it.
    refused = stopped.exit_code is None and found.message.startswith("TT_")
    widened = stopped.call in _WIDENED.split() or "f16" in stopped.dtypes
    of_the_fabric = _FABRIC.search(found.message)
    if refused and goes_with_wheel(target) and not (widened or of_the_fabric):
        return replace(verdict, first_bad_line=stopped.source_line), found.reusable
    other = "a real machine" if of_the_fabric else "the plugin's runtime"
    message = f"the ttnn wheel stops{where(stopped)}, where {other} may not: {found.message}"
    return _undecided(verdict, message), found.reusable


def _undecided(verdict: Verdict, message: str) -> Verdict:
    return replace(verdict, kind="inconclusive", evidence="compiled", message=message)
