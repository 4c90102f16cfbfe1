"""Tenstorrent's real compiler and runtime, on the mock card."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.engine.project import install, net
from tests.targets import programs
from tests.targets.machine import colleagues_shell
from tests.targets.programs import ADD, CHOLESKY, job
from tests.workspace import GOOD, QUICK, Workspace
from ttchop.errors import InputError, ToolError
from ttchop.pools.pool import open_pool
from ttchop.records.job import Tolerance
from ttchop.records.options import Options
from ttchop.records.targets import Machine, Target
from ttchop.targets import device
from ttchop.targets.resolve import resolve
from ttchop_cache import Store

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("store"), kernel_dir=os.environ.get("TTCHOP_KERNEL_DIR")) as store:
        target = resolve(Options(target="mock"), store)
        with contextlib.closing(open_pool(target, Machine(jobs=1), store, runs=True)) as opened:
            yield opened


@pytest.fixture
def store(store):
    yield store
    shutil.rmtree(store.root / "kernels", ignore_errors=True)  # each target has 400 MB there


def verdict(pool, source, **fields):
    return pool.submit(job(source, **fields)).result().verdict


def test_a_pass_has_its_evidence_and_its_ir(pool):
    assert verdict(pool, ADD, depth="compile").evidence == "compiled"
    result = pool.submit(job(ADD, tolerance=Tolerance(0.99, None))).result()
    assert (result.verdict.evidence, result.verdict.numbers, result.reusable) == ("ran", None, True)
    assert b"ttir.add" in result.blobs[result.verdict.ttir]
    assert b"ttnn.add" in result.blobs[result.verdict.ttnn]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (CHOLESKY, "failed to legalize operation 'stablehlo.cholesky'"),
        (
            programs.elementwise("add", "?x3xf32", 2),
            "TT_FATAL: Dynamic dimensions not supported: result_index=0",
        ),
    ],
    ids=["diagnostic", "assertion"],
)
def test_unsupported(pool, source, message):
    found = verdict(pool, source)
    assert (found.kind, found.stage, found.evidence, found.message) == (
        "unsupported",
        "stablehlo",
        None,
        message,
    )


def test_a_runtime_error(pool):
    assert verdict(pool, programs.INTEGER_ATTENTION, depth="compile").kind is None
    found = verdict(pool, programs.INTEGER_ATTENTION)
    assert (found.kind, found.stage) == ("runtime_error", "compiled")
    assert found.message == "TT_FATAL: Unsupported data format for input A: DataType::INT32"


@pytest.mark.parametrize(
    ("source", "wanted", "available"),
    [
        # The result, and the two vectors both as they are given and in tiles.
        (programs.OUTER_PRODUCT, 64 * 1024**3 + 8912896 + 2 * 16 * 1024**2, 34217131008),
        (programs.WIDE_CONCATENATION, 12000128, 1461376),
    ],
    ids=["DRAM", "L1"],
)
def test_out_of_memory(pool, source, wanted, available):
    result = pool.submit(job(source)).result()
    assert (result.verdict.kind, result.reusable) == ("out_of_memory", True)
    assert (result.verdict.bytes_wanted, result.verdict.bytes_available) == (wanted, available)


def test_an_op_that_this_build_leaves_out_is_no_failure(pool):
    found = verdict(pool, programs.CONVOLUTION_3D)
    assert (found.kind, found.evidence) == ("inconclusive", "compiled")
    assert "not linked in this libtt build" in found.message
    assert verdict(pool, ADD).evidence == "ran"


def test_a_large_convolution_runs(pool):
    assert verdict(pool, programs.LARGE_CONVOLUTION, depth="fit").evidence == "fits"


def test_a_timeout_costs_one_verdict(pool):
    result = pool.submit(job(ADD, timeout=1e-4)).result()
    assert (result.verdict.kind, result.reusable) == ("timeout", False)
    assert verdict(pool, ADD).evidence == "ran"


def test_a_bad_compile_option_is_not_laid_to_an_op(pool):
    with pytest.raises(InputError, match="Unknown boolean option value: maybe"):
        verdict(pool, ADD, compile_options={"enable_trace": "maybe"})


def test_a_system_descriptor_only_compiles(pool, pool_of, tmp_path):
    verdict(pool, ADD, depth="compile")
    saved = tmp_path / "p150.ttsys"
    with pool.reserve_device() as environ:
        assert Path(environ["TT_METAL_MOCK_CLUSTER_DESC_PATH"]).is_file()
        shutil.copy(Path(environ["TMPDIR"], "tt_pjrt_system_descriptor"), saved)
    described = pool_of(system_desc=str(saved), depth="compile")
    assert verdict(described, ADD, depth="run").evidence == "compiled"
    assert verdict(described, CHOLESKY).kind == "unsupported"

    # As if another release had saved it: its schema's hash differs.
    data = saved.read_bytes()
    schema = re.search(rb"[0-9a-f]{64}", data)[0]
    (other := tmp_path / "other.ttsys").write_bytes(data.replace(schema, schema[::-1]))
    with pytest.raises(ToolError, match=r"cannot even compile an addition: .*schema mismatch"):
        verdict(pool_of(system_desc=str(other), depth="compile"), ADD)


def test_one_chip_of_a_p300_opens_with_the_mesh_that_a_card_would_get(pool, tmp_path):
    with pool.reserve_device() as environ:
        p150 = Path(environ["TT_METAL_MOCK_CLUSTER_DESC_PATH"]).read_text()
    card = Target(name="device", arch="blackhole", plugin=None, label="", parts={"board": "p300c"})
    space = Workspace(tmp_path)
    (space.path / "add.mlir").write_text(ADD)
    (chip := tmp_path / "p300.yaml").write_text(
        re.sub(r"board_id: \d+", f"board_id: {0x45 << 36}", p150.replace("p150", "p300"))
    )
    space.env["TT_METAL_MOCK_CLUSTER_DESC_PATH"] = str(chip)
    assert "CUSTOM cluster" in space.ttchop("build", "--ir=add.mlir", *QUICK, code=3).err
    space.env |= device.BACKEND.late_variables(card, environ)
    assert space.ttchop("build", "--ir=add.mlir", *QUICK, "--json").json()["evidence"] == "compiled"


def test_tt_xlas_shell_on_a_shared_host_gives_the_same_keys(tmp_path):
    space = Workspace(tmp_path)
    space.model(GOOD)
    plain = space.env
    space.env = plain | colleagues_shell(tmp_path / "theirs") | {"TT_VISIBLE_DEVICES": "1"}
    del space.env["TT_METAL_RUNTIME_ROOT"]  # libtt has its own
    assert space.ttchop("build", "model.py", *QUICK, "--json").json()["work"]["ops_tested"] > 0
    space.env = plain
    work = space.ttchop("build", "model.py", *QUICK, "--json").json()["work"]
    assert (work["modules_exported"], work["ops_tested"]) == (0, 0)


def test_the_compile_options_and_variables_that_a_model_sets_reach_its_tests(project):
    def sets(options, variables="{}"):
        call = f"torch_xla.set_custom_compile_options({options})"
        return f"import torch_xla\n{call}\nos.environ.update({variables})"

    narrow = "{'experimental_weight_dtype': 'bfp_bf8', 'export_path': 'irs', 'optimisation_level': 1}"
    logs = project.path / "logs"
    install(project, sets_one="import os\nos.environ['TT_FROM_LIBRARY'] = '1'")
    project.add("plain", net(GOOD, "import sets_one"))
    project.add("narrow", net(GOOD, sets(narrow)))
    project.add("logs", net(GOOD, sets({}, {"TT_METAL_LOGS_PATH": str(logs), "TT_VISIBLE_DEVICES": "7"})))
    models = project.build("--depth=fit", code=0)["models"]

    def ttnn(name):
        return project.ttchop("ir", "full_model", "--level=ttnn", f"--model={name}").out

    assert ("bfp_bf8" in ttnn("narrow"), "bfp_bf8, " in ttnn("plain").partition("func.func")[2]) == (
        True,
        False,
    )
    assert project.analysis(name="narrow")["options"]["compile_options"] == {
        "experimental_weight_dtype": "bfp_bf8"
    }
    assert "Did you mean optimization_level?" in models["narrow"]["notes"][0]
    variables = {
        name: {part for part in one["toolchain"]["parts"] if "$TT" in part} for name, one in models.items()
    }
    assert variables == {"plain": set(), "narrow": set(), "logs": {"$TT_METAL_LOGS_PATH"}}
    assert models["logs"]["work"]["ops_tested"] == models["plain"]["work"]["ops_tested"] > 0
    assert any(logs.iterdir())  # the runtime itself has read it
    assert project.build("--depth=fit", code=0)["work"]["captured"] is False


def test_libtt_needs_another_runtime_for_a_simulator(pool_of, tmp_path):
    (tmp_path / "libttsim.so").touch()
    (tmp_path / "soc_descriptor.yaml").write_text("arch_name: BLACKHOLE")
    with pytest.raises(ToolError, match=r"cannot open a simulator.*\n  ttchop setup sim"):
        verdict(pool_of(simulator=str(tmp_path / "libttsim.so")), ADD)
