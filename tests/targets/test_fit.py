"""Depth fit and the memory account, held against the real runtime on the mock card."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.targets import programs
from tests.targets.machine import FIRST
from tests.targets.programs import ADD, elementwise, job, module
from ttchop.errors import TargetError
from ttchop.ir.memory import account_of
from ttchop.pools.pool import open_pool
from ttchop.records.options import Options
from ttchop.records.targets import Machine
from ttchop.targets import skipped_kernels
from ttchop.targets.resolve import resolve
from ttchop.targets.servers import Servers
from ttchop_cache import Store

slow = pytest.mark.slow
GIB = 1024**3


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def pool(home):
    with Store(home, kernel_dir=os.environ.get("TTCHOP_KERNEL_DIR")) as store:
        target = resolve(Options(target="mock"), store)
        with contextlib.closing(open_pool(target, Machine(jobs=1), store, runs=True)) as opened:
            yield opened


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store", kernel_dir=os.environ.get("TTCHOP_KERNEL_DIR")) as opened:
        yield opened


def fit(pool, source, **fields):
    return pool.submit(job(source, depth="fit", **fields)).result()


def lasting_objects():
    return {
        path: path.stat().st_size for path in Path(os.environ["TTCHOP_KERNEL_DIR"]).glob("*/cache/**/*.o")
    }


def outer_products(count, columns, weight=0):
    """A program that holds `count` results of 131072 rows at once, and then asks for `columns` more.

    With `weight`, it first multiplies by a weight of that many rows and columns.
    """
    big, last = "131072x8192xf32", f"131072x{columns}xf32"
    arguments = ["131072x1xf32", *["1x8192xf32"] * count, f"1x{columns}xf32"]
    types = [*[big] * count, last]
    lines = [
        f"%r{n} = stablehlo.dot_general %a0, %a{n + 1}, contracting_dims = [1] x [0]"
        f" : (tensor<131072x1xf32>, tensor<{arguments[n + 1]}>) -> tensor<{one}>"
        for n, one in enumerate(types)
    ]
    if weight:
        row, square = f"tensor<32x{weight}xbf16>", f"tensor<{weight}x{weight}xbf16>"
        role = '{mhlo.frontend_attributes = {ttcore.argument_type = "parameter", ttir.name = "w"}}'
        lines[:0] = [
            f"%w = stablehlo.custom_call @tt.mark_argument(%a{count + 3}) {role} : ({square}) -> {square}",
            f"%r{count + 1} = stablehlo.dot_general %a{count + 2}, %w, contracting_dims = [1] x [0]"
            f" : ({row}, {square}) -> {row}",
        ]
        arguments += [row[7:-1], square[7:-1]]
        types.append(row[7:-1])
    signature = ", ".join(f"%a{n}: tensor<{one}>" for n, one in enumerate(arguments))
    results = ", ".join(f"tensor<{one}>" for one in types)
    values = ", ".join(f"%r{n}" for n in range(len(types)))
    return "\n".join(
        [f"func.func @main({signature}) -> ({results}) {{", *lines, f"return {values} : {results}", "}"]
    )


@slow
def test_fit_builds_no_kernel_and_a_run_after_it_builds_them_all(pool, home):
    fit(pool, ADD)
    source = elementwise("negate", f"32x{32 * (9 + len(lasting_objects()))}xf32")  # its kernels are new
    before = lasting_objects()
    result = fit(pool, source)
    assert (result.verdict.evidence, result.notice, lasting_objects()) == ("fits", "", before)
    assert {path.stat().st_size for path in home.glob("scratch/*/slot-*/**/kernels/**/*.o")} == {0}

    assert pool.submit(job(source)).result().verdict.evidence == "ran"
    built = [size for path, size in lasting_objects().items() if path not in before]
    assert built and all(built)


@slow
@pytest.mark.parametrize(
    "source",
    [programs.INTEGER_ATTENTION, programs.WIDE_CONCATENATION, programs.CONVOLUTION_3D, programs.CHOLESKY],
    ids=["validation", "L1", "left out", "compiler"],
)
@pytest.mark.full
def test_fit_finds_what_run_finds(pool, source):
    quick, full = fit(pool, source).verdict, pool.submit(job(source)).result().verdict
    assert quick.kind and (quick.kind, quick.stage, quick.message) == (full.kind, full.stage, full.message)


@slow
def test_where_kernels_cannot_be_skipped_it_says_so_and_builds_them(pool_of, monkeypatch):
    monkeypatch.setattr(skipped_kernels, "_SCRIPT", "#!/bin/sh\nexit 1\n")
    result = fit(pool_of(target="mock", jobs=1), ADD)
    assert result.verdict.evidence == "fits"
    assert result.notice.startswith(
        "Building kernels, as jax-tt-plugin 0.1.0 (community build) cannot skip them: "
    )


@slow
@pytest.mark.full
def test_workers_build_the_same_kernels_side_by_side(pool_of):
    pool, rows = pool_of(target="mock", jobs=2), 32 * (9 + len(lasting_objects()))
    futures = [pool.submit(job(elementwise(op, f"32x{rows}xbf16"))) for op in ("abs", "negate")]
    assert [future.result().verdict.evidence for future in futures] == ["ran", "ran"]


def test_a_kernel_folder_with_a_space_in_its_path_is_refused_by_name(tmp_path):
    with (
        Store(tmp_path / "my store") as store,
        pytest.raises(TargetError, match=r"a space.*TTCHOP_KERNEL_DIR"),
    ):
        open_pool(resolve(Options(target="mock"), store), Machine(), store, runs=True)


def test_no_two_workers_that_build_kernels_share_a_server():
    class Server:
        closed = False

        def claim(self):
            return True

        def give_back(self):
            pass

        def close(self):
            self.closed = True

    servers = Servers(lambda number: Server())
    with ThreadPoolExecutor(3) as threads:
        taken = list(threads.map(lambda _: servers.take(), range(3)))
    assert len(set(taken)) == 3 and servers.first in taken
    others = [one for one in taken if one is not servers.first]
    servers.give_back(others[0], killed=False)
    servers.give_back(others[1], killed=True)
    servers.give_back(servers.first, killed=True)
    assert [one.closed for one in (servers.first, *others)] == [False, False, True]
    assert servers.take() is others[0] and servers.take() not in taken


@slow
def test_just_under_the_limit_the_account_and_the_allocator_both_pass(pool):
    verdict = fit(pool, outer_products(7, 7808)).verdict
    assert verdict.evidence == "fits"
    assert 0 < verdict.memory.usable_bytes - verdict.memory.peak_bytes < 64 * 1024**2


@slow
def test_just_over_the_limit_the_account_fails_what_the_allocator_would(pool):
    source = outer_products(7, 7936)
    verdict = pool.submit(job(source, depth="compile")).result().verdict
    assert (verdict.kind, verdict.too_large, verdict.memory.dram_bytes) == (
        "out_of_memory",
        True,
        34225520640,
    )
    assert 0 < verdict.memory.peak_bytes - verdict.memory.usable_bytes < 64 * 1024**2
    assert verdict.message.startswith("the whole model is too large")
    assert verdict.message.endswith(
        f"In bfloat16 it would need {verdict.memory.peak_bytes / 2 / GIB:.2f} GiB."
    )


@slow
def test_the_allocator_has_what_the_account_counts_also_in_block_floats(pool_of, monkeypatch):
    region = "10000000"
    monkeypatch.setenv("TT_RUNTIME_TRACE_REGION_SIZE", region)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("stand_ins") / "no_account"), os.pathsep)
    pool, uncounted = pool_of(target="mock", jobs=1), set()
    for dtype, each in {"": 2, "bfp_bf8": 17 / 16, "bfp_bf4": 9 / 16}.items():
        options = {"experimental_weight_dtype": dtype} if dtype else {}
        result = fit(pool, outer_products(7, 7936, weight=2048), compile_options=options)
        verdict = result.verdict
        assert (verdict.kind, verdict.memory) == ("out_of_memory", None)
        memory = account_of(result.blobs[verdict.ttnn].decode(), int(region)).memory
        assert memory.weights_bytes == 2048 * 2048 * each
        bank, allocated = re.search(r"bank size is (\d+) B \(allocated: (\d+) B", verdict.message).groups()
        assert 8 * int(bank) == memory.usable_bytes
        uncounted.add(8 * int(allocated) + verdict.bytes_wanted - memory.peak_bytes)
    assert 0 <= min(uncounted) <= max(uncounted) < 8 * 1024**2
    assert max(uncounted) - min(uncounted) < 32 * 1024  # the exponents alone take 256 KiB


@slow
def test_the_account_follows_a_traced_graph_into_its_functions(pool):
    source = outer_products(4, 8192)
    plain = pool.submit(job(source, depth="compile")).result().verdict
    traced = (
        pool.submit(job(source, depth="compile", compile_options={"enable_trace": "true"})).result().verdict
    )
    assert (plain.kind, plain.memory.peak_bytes // GIB) == (None, 20)
    # The five results have slots, and one more is held until it is copied to its own.
    assert traced.memory.peak_bytes // GIB >= 24


@slow
def test_a_run_beyond_the_host_budget_is_left_out_by_arithmetic_and_is_no_failure(pool):
    thin, wide = "4096x1024x2xbf16", "4096x2048xbf16"  # the runtime maps each of its pages on the host
    source = module([thin], wide, f"%r = stablehlo.reshape %a0 : (tensor<{thin}>) -> tensor<{wide}>")
    assert fit(pool, source, host_budget=128 * 1024**2).verdict.evidence == "fits"
    verdict = fit(pool, source, host_budget=128 * 1024**2 - 1).verdict
    assert (verdict.kind, verdict.evidence) == ("inconclusive", "compiled")
    assert "table for a reshape takes 134217728 B, beyond the host budget" in verdict.message


@slow
@pytest.mark.parametrize(
    ("option", "words"),
    [("enable_trace", "traced program"), ("enable_const_eval_on_cpu", "could not find dylib")],
)
def test_what_the_mock_or_libtt_cannot_run_is_counted_and_is_no_failure(pool, option, words):
    role = '{mhlo.frontend_attributes = {ttcore.argument_type = "parameter", ttir.name = "w"}}'
    tile = "tensor<32x32xf32>"
    source = module(
        ["32x32xf32"] * 2,
        "32x32xf32",
        f"%w = stablehlo.custom_call @tt.mark_argument(%a1) {role} : ({tile}) -> {tile}",
        f"%e = stablehlo.exponential %w : {tile}",
        f"%r = stablehlo.add %a0, %e : {tile}",
    )
    verdict = fit(pool, source, compile_options={option: "true"}).verdict
    assert (verdict.kind, verdict.evidence, verdict.memory.weights_bytes) == (
        "inconclusive",
        "compiled",
        4096,
    )
    assert words in verdict.message


@slow
def test_an_op_that_only_libtt_has_is_named(pool):
    assert fit(pool, ADD).verdict.own_ops == ()
    shift = fit(pool, elementwise("shift_right_arithmetic", "32x32xi32", 2)).verdict
    assert (shift.evidence, shift.own_ops) == ("fits", ("ttnn.bitwise_right_shift",))


@pytest.mark.parametrize(("board", "mocked"), [("p150a", None), ("p100a", "p100")])
def test_on_a_card_fit_uses_the_mock_of_its_chip(machine, store, board, mocked):
    machine.add_card(0, FIRST, board=board)
    options = Options(plugin=str(machine.plugin), depth="fit")
    target = resolve(options, store)
    assert (target.name, target.arch, target.stands_for, target.board) == (
        "mock",
        "blackhole",
        "device",
        mocked,
    )
    assert target.parts.get("mock board") == mocked
    assert resolve(replace(options, depth="run"), store).name == "device"
