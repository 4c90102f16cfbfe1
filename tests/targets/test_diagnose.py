"""Messages from Tenstorrent's trackers and from libtt that are slow or impossible to provoke on the mock."""

import pytest

from ttchop.targets.diagnose import diagnose, line_of_diagnostic, machine_fault

STAMP = "2026-01-01 00:00:00.000"


def assertion(message, tag="TT_FATAL"):
    return [
        f"{STAMP} | critical |          Always | {tag}: {message} (assert.hpp:104)",
        f"{STAMP} (  17.450s) [        B69C7B80]                utils.h:62     ERR| Exception:",
        f"{{{tag} @ /src/op.cpp:488: false",
        "info:",
        message,
        "backtrace:",
        " --- libtt_metal.so(+0x3afafd1)",
        "}",
    ]


def diagnostic(message):
    return [
        f'loc("scatter.42"): error: {message}',
        f"{STAMP} (  10.597s) [929626C0] module_builder.cc:1007 ERR| Failed to convert from SHLO to TTIR",
    ]


CODE = "INTERNAL: Error code: 13"


def found(lines, compiled=True):
    return diagnose("\n".join(lines), CODE, compiled)


@pytest.mark.parametrize(
    ("message", "wanted", "available"),
    [
        (
            "Out of Memory: Not enough space to allocate 3294625792 B DRAM buffer across 12 banks, where each"
            " bank needs to store 274686208 B, but bank size is 1071821792 B"
            " (allocated: 1071821792 B, free: 0 B)",
            3294625792,
            0,
        ),
        (
            "Statically allocated circular buffers on core range [(x=0,y=0) - (x=12,y=9)] grow to 2101768 B"
            " which is beyond max L1 size of 1572864 B",
            2101768,
            1572864,
        ),
        (
            "Statically allocated circular buffers in program 350188 clash with L1 buffers on core range"
            " [0-0 - 7-7]. L1 buffer allocated at 104448 and static circular buffer region ends at 107936",
            107936,
            104448,
        ),
        ("Available L1: 1330048 bytes. Operation requires more memory than available", None, 1330048),
    ],
)
def test_byte_counts(message, wanted, available):
    cause = found(assertion(message, "TT_THROW"))
    assert (cause.kind, cause.message) == ("out_of_memory", f"TT_THROW: {message}")
    assert (cause.bytes_wanted, cause.bytes_available) == (wanted, available)


def test_the_runtimes_own_timeout_is_never_reused():
    cause = found(assertion("TIMEOUT: device timeout, potential hang detected, the device is unrecoverable"))
    assert (cause.kind, cause.reusable) == ("timeout", False)


def test_an_assertion_that_the_compiler_survived_is_not_the_cause():
    cause = found([assertion("Out of Memory")[0], *diagnostic("failed to legalize")], compiled=False)
    assert (cause.kind, cause.message) == ("unsupported", "failed to legalize")


def test_a_kernel_that_does_not_build_is_not_reused():
    assert not found(assertion("trisc1 build failed")).reusable


def test_a_crash_keeps_its_last_words():
    cause = diagnose("LLVM ERROR: out of rules\nStack dump:", "the worker died", False, crashed=True)
    assert (cause.kind, cause.message) == ("crash", "the worker died: LLVM ERROR: out of rules")


def test_faults_of_the_machine():
    for line in ("sh: 1: /sfpi/bin/riscv-tt-elf-g++: Text file busy", "what():  std::bad_alloc"):
        assert machine_fault(f"before\n{line}\nafter") == line
    assert machine_fault("\n".join(assertion("Out of Memory: Not enough space"))) is None


@pytest.mark.parametrize("wait", ["", " in fetch queue wait"])
def test_the_runtimes_own_time_limit_is_never_stored(wait):
    diagnosis = found([f"TT_THROW: TIMEOUT: device timeout{wait}, potential hang detected"])
    assert (diagnosis.kind, diagnosis.reusable) == ("timeout", False)


SHARDED = """module {
  sdy.mesh @mesh = <["_axis_0"=1, "_axis_1"=2]>
  func.func @main(%arg0: tensor<4xf32>, %arg1: tensor<4xf32>) -> tensor<4xf32> {
    %0 = stablehlo.custom_call @tt.mark_argument(%arg1) : (tensor<4xf32>) -> tensor<4xf32>
    %1 = stablehlo.composite "tenstorrent.gelu" %arg0 {decomposition = @f0} : (tensor<4xf32>) -> tensor<4xf32>
    %2 = stablehlo.add %1, %0 : tensor<4xf32>
    return %2 : tensor<4xf32>
  }
  func.func private @f0(%arg0: tensor<4xf32>) -> tensor<4xf32> {
    %0 = stablehlo.tanh %arg0 : tensor<4xf32>
    return %0 : tensor<4xf32>
  }
}"""


@pytest.mark.parametrize(
    ("error", "line"),
    [
        ('loc("-":6:10): error: number of output elements', 6),
        ('loc("-":3:41): error: lowering for CollectivePermuteOp is not implemented yet', 6),
        ('loc("-":1:1): error: Could not compute local sharded shape for argument 1', 6),
        ('loc("-":10:10): error: failed to legalize operation', 5),
        ('loc(callsite("-":10:10 at "-":5:10)): error: failed to legalize operation', 5),
        ('loc("-":1:1): error: Mesh is not valid', None),
        ('loc("-":3:3): error: Could not update shapes', None),
        ('loc("-":99:1): error: beyond the program', None),
        ("error: nowhere", None),
    ],
)
def test_an_error_is_laid_to_an_op_of_main(error, line):
    assert line_of_diagnostic(error, SHARDED) == line
