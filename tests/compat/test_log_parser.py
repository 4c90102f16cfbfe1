import itertools
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ttchop.compat.log_parser import Block, parse_lines, parse_log

seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)
STAMP = "2026-01-01 00:00:00.000"
NOISE = f"{STAMP} | info     |           Metal | Closing device (device.cpp:12)"


def debug(text):
    return f"            RuntimeTTNN |    DEBUG | {text}"


def start(name="main"):
    return debug(f"Starting execution of program: {name}")


def finish(name="main"):
    return debug(f"Finished execution of program: {name}")


def op(name):
    return debug(f'Executing operation: %6 = "{name}"(%5) <{{layout = #ttnn.layout<tile>}}>')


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


def parsed(*lines):
    return list(parse_lines(f"{line}\n" for line in lines))


def brief(blocks):
    return [block[:3] for block in blocks]


def test_a_pass_and_a_failure():
    failure = assertion("Activation tensor must have batch size 1")
    assert parsed(start(), op("ttnn.add"), finish(), start(), op("ttnn.conv2d"), *failure, NOISE, "bye") == [
        Block(True, "ttnn.add", None, None),
        Block(False, "ttnn.conv2d", "TT_FATAL: Activation tensor must have batch size 1", "\n".join(failure)),
    ]


def test_an_error_in_a_const_eval_program_names_the_op_inside_it():
    inner = [start("main_const_eval_0"), op("ttnn.permute")]
    blocks = parsed(start(), op("ttnn.add"), *inner, *assertion("L1 is full", "TT_THROW"), start(), finish())
    assert brief(blocks) == [(False, "ttnn.permute", "TT_THROW: L1 is full"), (True, None, None)]
    blocks = parsed(start(), op("ttnn.add"), *inner, finish("main_const_eval_0"), finish())
    assert brief(blocks) == [(True, "ttnn.add", None)]


def test_an_error_that_the_program_survives_is_none():
    blocks = parsed(start(), op("ttnn.add"), assertion("tried")[0], op("ttnn.exp"), finish())
    assert blocks == [Block(True, "ttnn.exp", None, None)]


def test_a_release_build_logs_errors_alone():
    again = ["E   RuntimeError: TT_FATAL @ /src/op.cpp:488: false", "info:", "two", "backtrace:"]
    blocks = parsed(*assertion("one"), NOISE, *assertion("two"), NOISE, *again, *diagnostic("three"))
    assert brief(blocks) == [(False, None, text) for text in ("TT_FATAL: one", "TT_FATAL: two", "three")]


def test_a_log_without_the_tag_has_the_message_in_the_exception():
    old = [f"{STAMP} | critical | Always | Out of range (assert.hpp:103)", *assertion("Out of range")[1:]]
    assert brief(parsed(start(), op("ttnn.slice"), *old)) == [(False, "ttnn.slice", "TT_FATAL: Out of range")]


def test_a_compiler_crash_is_one_block():
    crash = ["LLVM ERROR: no rule", "PLEASE submit a bug report to ...", "Stack dump:", " #0 0x00007f"]
    assert parsed(*crash) == [Block(False, None, "LLVM ERROR: no rule", "\n".join(crash))]


def test_a_log_may_begin_anywhere():
    tail = [op("ttnn.full"), finish("main_const_eval_0"), op("ttnn.add"), finish()]
    assert parsed(*tail) == parsed(start("main_const_eval_0"), *tail) == [Block(True, "ttnn.add", None, None)]


@pytest.mark.parametrize("text", [b"", b"\xff\xfe\0\n", b"0 errors\nFinished execution of program: main\n"])
def test_other_files_have_no_blocks(tmp_path, text):
    (tmp_path / "log").write_bytes(text)
    assert list(parse_log(tmp_path / "log")) == []


@st.composite
def logs(draw):
    """Lines, and the blocks in them. Each op and message has its program's number."""
    lines, blocks = [], []
    fates = st.sampled_from(["pass", "TT_FATAL", "TT_THROW", "inner", "diagnostic", "crash", "cut"])
    for number, fate in enumerate(draw(st.lists(fates, max_size=6))):
        name, message = f"ttnn.op{number}", f"fault {number}."
        lines += [NOISE] * draw(st.integers(0, 2))
        if fate == "diagnostic":
            lines += diagnostic(message)
            blocks.append((False, None, message))
            continue
        lines.append(start())
        for inner in range(draw(st.integers(0, 2))):
            lines += [start(f"main_const_eval_{inner}"), op("ttnn.full"), finish(f"main_const_eval_{inner}")]
        lines += [start("main_const_eval_9")] * (fate == "inner") + [op(name)]
        if fate in ("pass", "cut"):
            lines += [finish()] * (fate == "pass")
            blocks.append((fate == "pass", name, None))
        elif fate == "crash":
            lines += [f"Fatal Python error: {message}", "", '  File "run.py", line 1']
            blocks.append((False, name, f"Fatal Python error: {message}"))
        else:
            tag = fate.replace("inner", "TT_FATAL")
            lines += assertion(message, tag)[: draw(st.sampled_from([1, 8]))]
            blocks.append((False, name, f"{tag}: {message}"))
    return lines, blocks


@seeded
@given(logs(), st.booleans(), st.sampled_from(["", "\r"]))
def test_each_trace_lands_on_its_own_op(log, coloured, ending):
    lines, expected = log
    if coloured:
        lines = [f"\x1b[32m{line.replace('|', chr(27) + '[0m|')}\x1b[0m" for line in lines]
    blocks = parsed(*(line + ending for line in lines))
    assert brief(blocks) == expected
    for number, block in enumerate(blocks):
        trace = block.error_trace or ""
        assert trace.count("fault ") == trace.count(f"fault {number}.")


@seeded
@given(logs(), st.integers(0, 1000))
def test_a_cut_changes_the_last_block_alone_and_makes_no_pass(log, share):
    lines, expected = log
    text = "".join(f"{line}\n" for line in lines)
    blocks = brief(parse_lines(text[: len(text) * share // 1000].splitlines(keepends=True)))
    assert len(blocks) <= len(expected)
    assert blocks[:-1] == expected[: len(blocks)][:-1]
    if blocks:
        success, last_op, _ = expected[len(blocks) - 1]
        assert blocks[-1][0] <= success
        assert blocks[-1][1] in (last_op, None, "ttnn.full")


def test_memory_is_constant(tmp_path):
    path = tmp_path / "log"
    program = "\n".join([start(), op("ttnn.add"), finish(), ""])
    with path.open("w") as log:
        log.writelines(itertools.repeat(program, 3000))
        log.write("\n".join([start(), op("ttnn.exp") + "x" * 8_000_000, *assertion("long")[:6], ""]))
        log.writelines(itertools.repeat(f" --- {'frame' * 40}\n", 20_000))
    tracemalloc.start()
    try:
        failed = [block[:3] for block in parse_log(path) if not block.success]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert failed == [(False, "ttnn.exp", "TT_FATAL: long")]
    assert peak < 1_000_000
