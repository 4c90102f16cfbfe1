"""Where a mismatch starts. The device is exact arithmetic with a fault put into some calls."""

from functools import partial

import numpy as np
import pytest

from tests.sim.ttnn_text import I32, call, graph, one_call
from ttchop.ir.translate.graph import read_graph
from ttchop.records.job import Tolerance
from ttchop.targets.runner import MachineFaultError
from ttchop.targets.sim import stops
from ttchop.targets.sim.worker import exact
from ttchop.targets.sim.worker.call_errors import CallErrors
from ttchop.targets.wheel.messages import Stopped
from ttchop.targets.worker.compare import compare

NORMAL = np.random.default_rng(0).standard_normal((32, 32), np.float32)
RULES = partial(compare, "device", tolerance=Tolerance(0.99, 0.05))
CHAIN = graph(
    call("neg", ["arg0"]), *(call(op, [n]) for n, op in enumerate(["abs", "sqrt", "neg", "neg", "neg"]))
)


def followed(text, values, fault):
    found = read_graph(text)
    errors = CallErrors(found, [values], RULES)
    known = {found.arguments[0]: values}
    for one in found.calls:
        right = exact.evaluate(one, [known[value] for value in one.operands]) or [values]
        known[one.results[0]] = fault(one.op, right[0])
        errors.add(one, [known[one.results[0]]])
    return errors


def place(errors, exact_is_wrong=False):
    found = errors.divergence(0, exact_is_wrong)
    return found and (found.cause, found.call, found.source_line)


def test_one_bad_call_is_named_and_not_those_that_inherit_its_error():
    errors = followed(CHAIN, NORMAL, lambda op, x: x * 2 if op == "sqrt" else x)
    assert place(errors) == ("one call", "ttnn.sqrt", 12)
    assert [one.passed for one in errors.along_the_graph] == [True, True, False, False, False, False]


def test_small_errors_add_up():
    errors = followed(CHAIN, NORMAL, lambda op, x: x * 1.02 if op == "neg" else x)
    assert place(errors) == ("adds up", "ttnn.neg", 14)
    largest = [one.max_error for one in errors.along_the_graph]
    assert largest[2:] == pytest.approx([1.02**0.5 * 1.02**n - 1 for n in range(4)], rel=1e-3)


def test_a_wrong_call_whose_result_is_not_used_is_not_blamed():
    text = graph(call("exp", ["arg0"]), call("neg", ["arg0"]))
    assert place(followed(text, NORMAL, lambda op, x: x * 2)) == ("one call", "ttnn.neg", 11)


def test_a_wrong_call_is_known_though_no_result_shows_it():
    text = graph(call("exp", ["arg0"]), call("neg", ["arg0"]))
    assert followed(text, NORMAL, lambda op, x: x * 2 if op == "exp" else x).wrong_call.call == "ttnn.exp"
    assert followed(CHAIN, NORMAL, lambda op, x: x * 1.02).wrong_call is None


def test_a_rounded_index_is_traced_to_the_call_that_rounds():
    text = graph(call("add", ["arg0", "arg0"]), call("neg", [0]), call("typecast", [1], result=I32))
    whole = np.arange(2048, 3072, dtype=np.float32).reshape(32, 32)
    errors = followed(text, whole, lambda op, x: x // 4 * 4 if op == "add" else x)
    assert place(errors) == ("rounded integers", "ttnn.add", 10)


def test_a_graph_that_the_device_computes_rightly_blames_the_lowering():
    assert place(followed(CHAIN, NORMAL, lambda op, x: x), exact_is_wrong=True) == ("lowering", None, None)


def test_nothing_is_claimed_past_a_call_without_a_formula():
    text = graph(call("dropout", ["arg0"], "prob = 0.5 : f32"), call("neg", [0]))
    assert place(followed(text, NORMAL, lambda op, x: x), exact_is_wrong=True) is None


def test_the_rows_that_pad_a_result_may_hold_anything():
    found = read_graph(
        one_call("nlp_concat_heads_decode", ["1x2x4x8xbf16"], "1x1x32x32xbf16", "num_heads = 4")
    )
    for first_wrong_row, blamed in ((2, False), (1, True)):
        errors = CallErrors(found, [NORMAL[:2].reshape(1, 2, 4, 8)], RULES)
        errors.add(
            found.calls[0], [np.where(np.arange(32)[:, None] < first_wrong_row, NORMAL, 9)[None, None]]
        )
        assert bool(errors.wrong_call) == blamed


def test_a_block_float_shares_an_exponent_among_16_values():
    [cast] = read_graph(one_call("typecast", ["1x32xbf16"], "1x32xbfp_bf4")).calls
    [[rounded]] = exact.evaluate(cast, [np.float32([[7.9, -2.6, 0.4, *[0] * 13, 0.4, *[0] * 15]])])
    assert rounded[[0, 1, 2, 16]].tolist() == [7, -3, 0, 0.375]


@pytest.mark.parametrize(
    ("output", "exit_code", "said"),
    [
        (
            "[9] ERROR: UnimplementedFunctionality: sfpu",
            1,
            "the simulator lacks what a kernel needs at ttnn.exp: ERROR",
        ),
        ("[9] ERROR: MissingSpecification: x", 1, "the simulator lacks"),
        ("[9] ERROR: UndefinedBehavior: x", 1, "objects to a kernel at ttnn.exp, which a card may survive"),
        ("[9] ERROR: AssertionFailure: x", 1, "the simulator failed at ttnn.exp"),
        (
            "| TT_FATAL: needs bfloat16 (assert.hpp:1)",
            None,
            "wheel's does not at ttnn.exp: TT_FATAL: needs bfloat16",
        ),
        ("", -11, "wheel's does not at ttnn.exp: it died of signal SIGSEGV"),
    ],
)
def test_why_a_script_stopped(output, exit_code, said):
    message, reusable = stops.explain(Stopped("RuntimeError", exit_code, call="exp"), output)
    assert said in message and reusable


@pytest.mark.parametrize(
    ("output", "exit_code"), [("", -9), ("No space left on device", None), ("ERROR: SystemError: mmap", 1)]
)
def test_a_fault_of_the_machine_is_no_verdict(output, exit_code):
    with pytest.raises(MachineFaultError):
        stops.explain(Stopped("", exit_code, call="exp"), output)
