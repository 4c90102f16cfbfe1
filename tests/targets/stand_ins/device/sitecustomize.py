"""Puts a CPU with chosen faults in the place of a card, in each process that has this folder on its path.

$STAND_IN_MACHINE holds the machine's dev/ and sys/, a journal of the cards' work, and switches (empty files).
"""

import os
import re
import signal
import sys
import time
from pathlib import Path

MACHINE = Path(os.environ["STAND_IN_MACHINE"])


def card():
    return os.environ.get("TT_VISIBLE_DEVICES", "none")


def note(event):
    with (MACHINE / "journal").open("a") as journal:
        journal.write(f"{event} {card()}\n")


def on(switch):
    return (MACHINE / switch).exists()


def log(level, message):
    """As tt-logger does, it takes each setting from either of two variables."""

    def setting(name):
        return os.environ.get(f"TT_LOGGER_{name}") or os.environ.get(f"TT_METAL_LOGGER_{name}", "")

    hidden = level == "warning" and (setting("LEVEL").lower() == "error" or setting("TYPES"))
    if not (hidden or setting("FILE")):
        print(f"2026-01-01 00:00:00.000 | {level} | {message}")


def fatal(message):
    log("critical", f"         Always | TT_FATAL: {message} (assert.hpp:104)")
    raise RuntimeError("INTERNAL: Error code: 13")


def misbehave(text):
    wedged = MACHINE / f"wedged-{card()}"
    if wedged.exists():
        fatal("Read 0xffffffff over PCIe ID 0: the board should be reset.")
    if on("simulator-gap") and "stablehlo.negate" in text:
        print("[2904] ERROR: UnimplementedFunctionality: tensix_sfpu: instr_mod=3", flush=True)
        os._exit(1)
    if "stablehlo.sine" in text:
        if on("hangs-wedge"):
            wedged.touch()
        (MACHINE / "hanging").touch()  # see tests/stand_ins/gates/hang_timer.py
        time.sleep(600)
    if "stablehlo.cosine" in text:
        os.kill(os.getpid(), signal.SIGSEGV)
    if "stablehlo.cbrt" in text:
        os.kill(os.getpid(), signal.SIGKILL)
    if "stablehlo.floor" in text:
        fatal("Failed to write kernel.elf: No space left on device")
    if "stablehlo.ceil" in text:
        fatal("Activation tensor must have batch size 1. got 2204")
    if on("full") and "stablehlo.negate" in text:
        fatal("Out of Memory: Not enough space to allocate 4096 B DRAM buffer across 8 banks")
    if "stablehlo.sqrt" in text:  # passes, and leaves the card broken
        wedged.touch()
    while "stablehlo.abs" in text and on("busy"):
        time.sleep(0.01)


def check_mesh():
    """One visible chip opens with no mesh but that of one chip, and a p300's opens only with that."""
    named = os.environ.get("TT_MESH_GRAPH_DESC_PATH")
    boards = MACHINE.glob("sys/class/tenstorrent/*/tt_card_type")
    if named and ("," in card() or Path(named).read_text() != "p150"):
        fatal("Graph specified in MGD could not fit in the discovered physical topology")
    if not named and "," not in card() and any(board.read_text().startswith("p300") for board in boards):
        fatal("Custom fabric mesh graph descriptor path must be specified for CUSTOM cluster type")


def install():
    import ml_dtypes

    from ttchop.ir import memory
    from ttchop.ir.shardings import without_shardings
    from ttchop.targets.environment import after_loading
    from ttchop.targets.pjrt.worker import client, plugin

    class Device(client.Host):
        arch = "Blackhole"

        def compile(self, text, options, mesh=(1, 1)):
            if on("drops-sigmoid"):
                text = text.replace("stablehlo.logistic", "stablehlo.convert")
            if mesh != (1, 1):  # it partitions only what is all elementwise, on one matrix split by columns
                stage = Path(options["export_path"], "irs/shlo_compiler_1.mlir")
                stage.parent.mkdir(parents=True)
                stage.write_text("    return %arg0 : as the results are split like it")
                text = re.sub(r"x(\d+)x", lambda size: f"x{int(size[1]) // mesh[1]}x", text)
                text = without_shardings(text)
            return text, super().compile(text, options, mesh)

        def run_on_mesh(self, executable, inputs, program, fetch):
            note("run")
            return super().run_on_mesh(executable[1], inputs, program, fetch)

        def run(self, executable, inputs, fetch):
            text, compiled = executable
            note("check" if text.count("stablehlo.") == text.count("stablehlo.add %arg0, %arg1") else "run")
            misbehave(text)
            results = super().run(compiled, inputs, fetch)
            if on("rounds-integers"):
                return [
                    each.astype(ml_dtypes.bfloat16).astype(each.dtype) if each.dtype.kind == "i" else each
                    for each in results
                ]
            return results

    def open_device():
        if card() == "none" and not on("has-mock"):
            fatal("this stand-in has no mock card")
        if on("held-by-another"):
            log("warning", "UMD | Waiting for lock 'CHIP_IN_USE_0_PCIe' which is held by PID: 4242")
        while on("held-by-another"):
            time.sleep(0.01)
        if card() != "none":
            check_mesh()
        if (refusal := MACHINE / f"refuses-{card()}").exists():
            fatal(refusal.read_text())
        note("open")
        return Device(1 if on("unlinked") else card().count(",") + 1)

    def evaluate(host, text, inputs, real=client.Host.evaluate):
        whole = text.count("stablehlo.") > 1
        if on("reference-crashes" if whole else "search-crashes") and "stablehlo.add %arg0" not in text:
            os.abort()
        return real(host, text, inputs)

    def load(target, kernels):
        if target.info.uses_cards:  # its mock has no descriptor to find
            os.environ.update(after_loading(target, kernels, os.environ))

    def account_of(ttnn, trace_bytes):
        """A CPU makes no TTNN, so it has an account only if a test gives it some."""
        given = MACHINE / "ttnn"
        return real_account_of(given.read_text()) if given.exists() else None

    real_account_of, memory.account_of = memory.account_of, account_of
    client.Host.evaluate = evaluate
    client.open_device = open_device
    plugin.load = load
    plugin.shut_down = lambda target: note("close")


if {f"ttchop.targets.{name}.worker.main" for name in ("pjrt", "wheel", "sim")} & set(sys.orig_argv):
    install()
elif "ttchop" in sys.orig_argv:
    from ttchop.targets import cards

    cards.ROOT = MACHINE
