"""Sharded programs that libtt's Shardy gets wrong by itself, and those for which ttchop has no bridge."""

import contextlib
import re
from collections import Counter

import pytest

from tests.targets.sharded import (
    FIRST_LINE,
    cache_write,
    call,
    composite,
    embedding,
    norm,
    sharded,
    signature,
)
from ttchop.config.residents import chosen_residence
from ttchop.ir.worker.bridges import bridge, bridged
from ttchop.ir.worker.sharding_rules import Call, words_of
from ttchop.pools.pool import open_pool
from ttchop.records.options import Options
from ttchop.records.targets import Machine
from ttchop.targets.resolve import resolve
from ttchop_cache import Store

BY_HEADS, BY_BATCH = ((), (1,), (), ()), ((1,), (), (), ())
PAGES, TOKEN, TABLE = "8x4/1x32x64xbf16", "1x2x4/1x64xbf16", "2x4xi32"
WHOLE_PAGES, PROMPT = "8x4x32x64xbf16", "2x4/1x32x64xbf16"
CAUSAL = {"is_causal": True, "has_attention_mask": False, "has_attention_sink": False}
LATENT = CAUSAL | {"head_dim_v": 32, "has_value": False}
TOP = "k = 4 : i64, dim = 1 : i64, largest = true, sorted = true"
NORMALIZED = ["2/1x32x8x8xbf16", *["32xbf16"] * 4]


def attention(query, *others):
    causal = f"is_causal = {str(not others[2:] or others[2] == 'i1').lower()}"
    return composite("scaled_dot_product_attention", causal, [query, *others], re.sub(r"/\d", "", query))


def argmax(input, result):
    return composite("argmax", f"dim = {input.count('x') - 1} : i64, keepdim = false", [input], result)


def experts(rows, weights, sparsity, result):
    flags = {"is_input_a_sparse": True, "is_input_b_sparse": False}
    return call("sparse_matmul", flags, [rows, weights, sparsity], result)


# Each with how its result is split, and the ops that it must have, among them all that join chips.
BRIDGED = {
    "norm by rows": (norm("4/1x64xbf16", "64xbf16"), ((1,), ()), {"rms_norm": 1}),
    "norm across chips": (
        norm("4x64/1xbf16", "64/1xbf16"),
        ((), (1,)),
        {"rms_norm_pre_all_gather": 1, "all_gather": 1},
    ),
    "norm with a split weight": (
        norm("4x64xbf16", "64/1xbf16"),
        ((), (1,)),
        {"rms_norm": 1, "all_gather": 1},
    ),
    "grouped heads": (attention("2x8/1x32x64xbf16", PROMPT, PROMPT, "i1"), BY_HEADS, {}),
    "attention with a mask": (
        attention("2/1x4x32x64xbf16", *["2x4x64x64xbf16"] * 2, "2x1x32x64xbf16"),
        BY_BATCH,
        {},
    ),
    "attention by tokens": (
        attention("2x4x64/1x64xbf16", *["2x4x64x64xbf16"] * 2),
        ((), (), (1,), ()),
        {"all_gather": 1},
    ),
    "topk by rows": (composite("topk_values", TOP, ["8/1x256xbf16"], "8x4xbf16"), ((1,), ()), {"topk": 1}),
    "topk across chips": (
        composite("topk_values", TOP, ["8x256/1xbf16"], "8x4xbf16"),
        (),
        {"topk": 2, "all_gather": 1},
    ),
    "argmax by rows": (argmax("8/1x256xbf16", "8xi64"), ((1,),), {"argmax": 1}),
    "argmax of three axes": (argmax("2x8x256/1xbf16", "2x8xi64"), (), {"argmax": 1, "all_gather": 1}),
    "gather": (
        composite("gather", "dim = 1 : i64", ["8x64/1xbf16", "8x16xi64"], "8x16xbf16"),
        (),
        {"gather": 1, "all_gather": 1},
    ),
    "embedding by vocabulary": (embedding("64/1x64xbf16"), (), {"embedding": 1, "all_gather": 1}),
    "embedding by features": (embedding("64x64/1xbf16"), ((), (1,)), {"embedding": 1}),
    "cache by heads": (cache_write("2x4/1x64x32xbf16"), BY_HEADS, {}),
    "cache by positions": (cache_write("2x4x64/1x32xbf16"), ((), (), (1,), ()), {"all_gather": 1}),
    "batch norm": (
        sharded(
            NORMALIZED,
            "2x32x8x8xbf16",
            '%r = "stablehlo.batch_norm_inference"(%a0, %a1, %a2, %a3, %a4) {epsilon = 1.0e-5 : f32,'
            f" feature_index = 1 : i64}} : {signature(NORMALIZED, ['2x32x8x8xbf16'])}",
        ),
        BY_BATCH,
        {"batch_norm_inference": 1},
    ),
    "attention call": (
        call("scaled_dot_product_attention", CAUSAL, [PROMPT] * 3, "2x4x32x64xbf16"),
        BY_HEADS,
        {},
    ),
    "paged write": (
        call("paged_update_cache", {"share_cache": False}, [PAGES, TOKEN, "2xi32", TABLE], WHOLE_PAGES),
        BY_HEADS,
        {"paged_update_cache": 1},
    ),
    "paged fill": (
        call("paged_fill_cache", {}, [PAGES, "1x4x32x64xbf16", TABLE, "1xi32"], WHOLE_PAGES),
        BY_HEADS,
        {"paged_fill_cache": 1},
    ),
    "paged decode": (
        call(
            "paged_scaled_dot_product_attention_decode",
            CAUSAL | {"has_cur_pos_tensor": True},
            [TOKEN, PAGES, PAGES, TABLE, "2xi32"],
            "1x2x4x64xbf16",
        ),
        ((), (), (1,), ()),
        {"paged_scaled_dot_product_attention_decode": 1},
    ),
    "chunked prefill": (
        call(
            "chunked_scaled_dot_product_attention",
            {},
            [PROMPT, PAGES, PAGES, TABLE, "1xi32"],
            "2x4x32x64xbf16",
        ),
        BY_HEADS,
        {"chunked_scaled_dot_product_attention": 1},
    ),
    "latent prefill": (
        call("flash_mla_prefill", LATENT, [PROMPT, "2x1x32x64xbf16"], "2x4x32x32xbf16"),
        BY_HEADS,
        {},
    ),
    "latent decode": (
        call(
            "paged_flash_mla_decode",
            LATENT | {"has_cur_pos_tensor": True},
            [TOKEN, "8x1x32x64xbf16", TABLE, "2xi32"],
            "1x2x4x32xbf16",
        ),
        ((), (), (1,), ()),
        {"paged_flash_multi_latent_attention_decode": 1},
    ),
    "experts": (
        experts("1x4x32x64xbf16", "1x4/1x64x32xbf16", "1x1x1x4xbf16", "1x4x32x32xbf16"),
        BY_HEADS,
        {"sparse_matmul": 1},
    ),
    "experts by their inputs": (
        experts("1x4x32x64xbf16", "1x4x64/1x32xbf16", "1x1x1x4xbf16", "1x4x32x32xbf16"),
        (),
        {"sparse_matmul": 1, "all_reduce": 1},
    ),
}


@pytest.fixture(scope="module")
def test_on(tmp_path_factory):
    """Compiles a job for a machine, and returns its verdict and how often its TTNN has each op."""
    pools = {}
    with contextlib.ExitStack() as stack:
        kernels = tmp_path_factory.getbasetemp() / "kernels"
        store = stack.enter_context(Store(tmp_path_factory.mktemp("store"), kernel_dir=kernels))

        def tested(job, machine="p300"):
            if machine not in pools:
                target = resolve(Options(target="mock", machine=machine, depth="compile"), store)
                pool = open_pool(target, Machine(jobs=1, residence=chosen_residence()), store, runs=False)
                pools[machine] = stack.enter_context(contextlib.closing(pool))
            result = pools[machine].submit(job).result()
            ttnn = result.blobs.get(result.verdict.ttnn, b"").decode()
            return result.verdict, Counter(re.findall(r'"ttnn\.(\w+)"', ttnn))

        yield tested


@pytest.mark.parametrize("name", BRIDGED)
def test_no_line_moves(name):
    text = BRIDGED[name][0].text
    before, after = text.split("\n"), bridged(text).split("\n")
    ops = [re.findall(r"stablehlo\.\w+|func\.func", line) for line in (*before, *after)]
    assert ops[: len(before)] == ops[len(before) :]
    assert bridge(text)[1] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", BRIDGED)
def test_the_ops_are_those_that_the_rule_gives(name, test_on):
    job, spec, wanted = BRIDGED[name]
    verdict, ops = test_on(job)
    assert (verdict.kind, verdict.message, verdict.result_specs) == (None, "", (spec,))
    assert {op: count for op, count in ops.items() if op in wanted or op.startswith("all_")} == wanted


def test_a_rule_that_does_not_fit_its_call_is_no_rule():
    assert words_of("tt.sampling", Call([(2, 8), (2, 8), (2,)], [(2,)], "")) == ["bC", "bC", "b", "b"]
    assert words_of("tt.sampling", Call([(2, 8, 8)], [(2,)], "")) is None
    assert words_of("tt.scaled_dot_product_attention", Call([(2, 8)], [(2, 8)], "")) is None


def test_an_op_in_a_loop_has_no_bridge():
    table = "tensor<64x64xbf16>"
    job = sharded(
        ["64/1x64xbf16", "64xi32", "i1"],
        "64x64xbf16",
        f"%r = stablehlo.while(%t = %a0) : {table} cond {{ stablehlo.return %a2 : tensor<i1> }} do {{",
        '%g = "stablehlo.gather"(%t, %a1) <{dimension_numbers = #stablehlo.gather<offset_dims = [1],'
        " collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64:"
        f" 1, 64>}}> : ({table}, tensor<64xi32>) -> {table} stablehlo.return %g : {table} }}",
    )
    text, [left] = bridge(job.text)
    assert (text, left.name, left.split) == (job.text, "stablehlo.gather", True)


def fill(cache):
    return call("fill_cache", {"batch_offset": 0}, [cache, "1x4x32x64xbf16"], "1x4x64x64xbf16")


@pytest.mark.slow
def test_an_op_without_a_bridge_is_undecided_if_its_tensors_are_split(test_on):
    verdict, ops = test_on(fill("1x4/1x64x64xbf16"))
    assert (verdict.kind, verdict.least_evidence, verdict.first_bad_line) == (
        "inconclusive",
        None,
        FIRST_LINE,
    )
    assert "tt.fill_cache" in verdict.message and "--plugin" in verdict.message
    assert not ops and verdict.memory is None  # so that no runtime can make a pass of it
    assert test_on(fill("1x4x64x64xbf16"))[0].evidence == "compiled"


@pytest.mark.slow
def test_what_compiles_without_a_bridge_is_no_pass(test_on):
    """Each chip would attend to its half of the keys alone, and no shape shows that."""
    keys = "2x4x64/1x64xbf16"
    job = call(
        "scaled_dot_product_attention_decode", CAUSAL, ["1x2x4x64xbf16", keys, keys, "2xi32"], "1x2x4x64xbf16"
    )
    verdict = test_on(job)[0]
    assert (verdict.kind, verdict.least_evidence) == ("inconclusive", None)
    assert "may be wrong" in verdict.message


@pytest.mark.slow
def test_what_fails_on_one_chip_too_is_a_failure(test_on):
    verdict = test_on(call("no_such_op", {}, ["64/1x64xbf16"], "64x64xbf16"))[0]
    assert (verdict.kind, verdict.first_bad_line) == ("unsupported", FIRST_LINE)
    assert "stablehlo.custom_call" in verdict.message


@pytest.mark.slow
def test_the_optimiser_takes_the_machine(test_on):
    """It opens a mock of its own, and aborts unless that has the descriptor's cores."""
    job = norm("4/1x64xbf16", "64xbf16", compile_options={"optimization_level": "1"})
    assert test_on(job)[0].evidence == "compiled"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "line", "words"),
    [
        (
            sharded(
                ["64/0x64xbf16", "64/1x64xbf16"],
                "64x64xbf16",
                "%r = stablehlo.add %a0, %a1 : tensor<64x64xbf16>",
                mesh=(2, 2),
            ),
            FIRST_LINE,
            "CollectivePermuteOp is not implemented",
        ),
        (
            sharded(["3/1x64xbf16"], "3x64xbf16", "%r = stablehlo.negate %a0 : tensor<3x64xbf16>"),
            FIRST_LINE,
            "Could not compute local sharded shape for argument 0",
        ),
    ],
)
def test_a_bad_sharding_is_a_failure_with_its_line(job, line, words, test_on):
    verdict = test_on(job, "qb2-blackhole")[0]
    assert (verdict.kind, verdict.first_bad_line) == ("unsupported", line)
    assert words in verdict.message
