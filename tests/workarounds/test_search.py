"""--try-workarounds through the command, on the real toolchain."""

import shutil

import pytest

from tests.engine.project import BAD, GOOD, failures, module, net, work
from ttchop.records.workaround import Candidate
from ttchop.workarounds.methods import summary_of

pytestmark = pytest.mark.slow

TRY = ("--target", "mock", "--depth", "fit", "--try-workarounds")
GROUPED = "torch._grouped_mm(x, self.w, offs=ends)"
EXPERTS = {
    "init": "self.w = nn.Parameter(torch.randn(2, 32, 32, dtype=torch.bfloat16))",
    "inputs": "torch.randn(16, 32).bfloat16(), torch.tensor([8, 16], dtype=torch.int32)",
}
MIXTURE = """
import torch
from transformers import MixtralConfig, MixtralModel
def load_model():
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    config = MixtralConfig(**sizes, num_attention_heads=1, num_key_value_heads=1, use_cache=False)
    return MixtralModel(config).bfloat16()
def get_inputs():
    return torch.randint(64, (1, 32))
"""
THIN = "x.reshape(2, 2, 1024, 320, 32).permute(2, 3, 4, 0, 1).reshape(1024, 320, 128)"
WRITTEN_VIEW = f"""x:
y = {THIN.rpartition(".")[0]}.contiguous()
y.view(1024, 320, 128).add_(1)
return y.view(1024, 320, 128)"""
HEAVY = "return nn.Sequential(*[nn.Linear(16384, 16384, bias=False, device='meta') for _ in range(40)])"
COMPILE, LAZY = {"depth": "compile"}, {"front_end": "torch-xla"}
# name -> the model, its options, and the summary of the workaround that each of its failures must get
MENDED = {
    "scan": (net(BAD), {}, "aten::cummax as a scan of shifted comparisons"),
    "grouped": (
        module(f"x, ends: {GROUPED}", **EXPERTS),
        {},
        "aten::_grouped_mm as a dense matmul with a mask",
    ),
    "fallback": (net("torch.fmax(x, -x)"), {}, "aten::fmax as a comparison and a select"),
    "inverse": (
        module("x: torch.linalg.inv(x)", inputs="torch.eye(2).flip(0) + 0.1"),
        COMPILE,
        "aten::linalg_inv_ex by Gauss-Jordan elimination",
    ),
    "pooling": (
        module("x: self.pool(x[None])", "self.pool = nn.MaxPool2d(2, return_indices=True)"),
        COMPILE,
        "aten::max_pool2d_with_indices by comparing strided slices",
    ),
    "long_sum": (
        module("x: x.cumsum(0, dtype=torch.int32)", inputs="torch.randint(2, (10**7,), dtype=torch.int32)"),
        {},
        "aten::cumsum in blocks of 1,024",
    ),
    "thin": (
        module(f"x: {THIN}", inputs="torch.randn(4, 1024, 320, 32)"),
        COMPILE,
        "aten::_unsafe_view in steps that avoid a thin last axis",
    ),
    "compiled_branch": (
        module(f"x: {BAD} if torch.compiler.is_compiling() else {GOOD}"),
        COMPILE,
        "aten::cummax as a scan of shifted comparisons",
    ),
    "decomposed": (
        module("x: self.layer(x)", "self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))"),
        COMPILE | LAZY,
        "PyTorch's own decomposition of aten::_weight_norm_interface",
    ),
    "dtype": (module("x: x.int().sort(-1).values"), {}, "aten::sort in float32 in place of int32"),
    "mixture": (MIXTURE, COMPILE, summary_of(Candidate("dense_experts"))),
}
OTHERS = {
    "passing": (net(GOOD), {}),
    "hidden": (module(f"x, ends:\ny = {GROUPED}\ny = y.cummax(0).values\nreturn y.lgamma()", **EXPERTS), {}),
    "two_at_once": (net(f"y = {BAD}\nreturn torch.fmax(y, x)"), {}),
    "device_line": (
        module(f"x:\ny = {BAD}\nif x.is_xla:\n    y = (-y).cummax(-1).values\nreturn y"),
        COMPILE,
    ),
    "device_branch": (module(f"x: {BAD} if x.is_xla else x[0].cummax(0).values"), COMPILE),
    "float32": (module("x: x", inputs="torch.randn(1, 16384)", load=HEAVY), COMPILE),
    "weightless": (net(BAD, load="model.to('meta')"), {}),
    # Too close to singular for two eliminations to agree.
    "unequal": (
        module("x: torch.linalg.inv(x)", inputs="1 / (torch.arange(7.)[:, None] + torch.arange(1, 8))"),
        {},
    ),
    "written_view": (
        module(
            WRITTEN_VIEW,
            inputs="torch.randn(4, 1024, 320, 32)",
        ),
        COMPILE,
    ),
}


@pytest.fixture(scope="module")
def suite(shared):
    for name, (source, options, *_) in (MENDED | OTHERS).items():
        shared.add(name, source, **{"depth": "fit", "try_workarounds": True} | options)
    result = shared.build(flags=("--target", "mock"))
    shutil.copytree(shared.path / "ttchop-out", shared.path / "first")
    return result["models"]


def workarounds(result):
    return [finding["advice"]["workaround"] for finding in result["findings"] if finding["fails"]]


@pytest.mark.parametrize("name", MENDED)
def test_each_failure_gets_a_verified_workaround(shared, suite, name):
    result, found = suite[name], workarounds(suite[name])
    assert {(one["summary"], one["verified"]) for one in found} == {(MENDED[name][2], True)}
    evidence = "compiled" if MENDED[name][1].get("depth") else "fits"
    assert result["workarounds"] == {
        "complete": True,
        "passed": True,
        "verified": True,
        "evidence": evidence,
        "failures_left": 0,
    }
    assert not result["passed"]  # the model itself still fails
    assert (shared.path / name / "model.py").read_text().strip() == MENDED[name][0].strip()
    text = (shared.path / "first" / found[0]["file"]).read_text()
    assert (
        "# Verified. In PyTorch" in text and "# Cost: " in text and "ttchop" not in text.partition("\n\n")[2]
    )


@pytest.mark.parametrize("name", ["scan", "grouped", "mixture"])
def test_the_file_mends_the_model_when_it_is_used_as_it_says(shared, suite, name):
    shutil.copy(shared.path / "first" / workarounds(suite[name])[0]["file"], shared.path / name)
    used = "import model, workaround\nget_inputs = model.get_inputs\n"
    shared.write(
        f"{name}/used.py", used + "def load_model():\n    return workaround.apply(model.load_model())"
    )
    assert shared.build(f"{name}/used.py", code=0)["findings"] == []


def test_a_model_that_passes_has_no_search(suite):
    assert (suite["passing"]["passed"], suite["passing"]["workarounds"]) == (True, None)


def test_failures_behind_the_first_show_in_the_same_run(shared, suite):
    first, *hidden = suite["hidden"]["findings"]
    assert (first["kind"], first["behind"]) == ("trace_error", [])
    assert {(one["torch_op"], one["source"], *one["behind"]) for one in hidden} == {
        ("aten::cummax", "model.py:10", first["id"]),
        ("aten::lgamma", "model.py:11", first["id"]),
    }
    by_op = {one["torch_op"]: one["advice"]["workaround"] for one in (first, *hidden)}
    assert {op: one and one["verified"] for op, one in by_op.items()} == {
        "aten::_grouped_mm": True,
        "aten::cummax": True,
        "aten::lgamma": None,
    }
    assert suite["hidden"]["workarounds"] == {
        "complete": True,
        "passed": False,
        "verified": True,
        "evidence": None,
        "failures_left": 1,
    }
    scan = next(one for one in hidden if one["op"])
    assert "fails the same way" in shared.ttchop("replay", f"first/{scan['repro']}", code=1).out


def test_a_hidden_failure_is_no_regression_and_no_fix(shared, suite):
    for folder, flags in {"plain": TRY[:-1], "tried": TRY}.items():
        shared.build("hidden/model.py", "--dir", folder, flags=flags)
    for pair in (("plain", "tried"), ("tried", "plain")):
        diff = shared.ttchop("diff", *pair, "--json").json()
        assert (diff["regressed"], diff["fixed"], diff["causes"]) == ([], [], [])


def test_a_model_that_is_too_large_in_float32_is_offered_bfloat16(suite):
    (found,) = workarounds(suite["float32"])
    assert ("--dtype bfloat16" in found["summary"], suite["float32"]["workarounds"]["passed"]) == (True, True)


def test_ready_made_ir_gets_a_compile_option_that_then_mends_it(shared, suite):
    program = f"first/{suite['dtype']['findings'][0]['repro']}/stablehlo.mlir"
    (found,) = workarounds(shared.build("--ir", program, flags=TRY))
    assert (found["summary"], found["verified"]) == (
        "the compile options --option optimization_level=1",
        True,
    )
    assert shared.build("--ir", program, "--option", "optimization_level=1", flags=TRY, code=0)["passed"]


def test_two_failures_of_one_module_are_both_mended(suite):
    assert [one["verified"] for one in workarounds(suite["two_at_once"])] == [True, True]
    assert suite["two_at_once"]["workarounds"]["passed"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("weightless", "no values to compare"),
        ("device_branch", "does not make this call"),
        ("device_line", "does not make this call"),
    ],
)
def test_what_was_not_compared_is_not_verified(shared, suite, name, reason):
    (found,) = workarounds(suite[name])
    assert not found["verified"] and not suite[name]["workarounds"]["verified"]
    assert reason in (shared.path / "first" / found["file"]).read_text().replace("\n# ", " ")


@pytest.mark.parametrize(
    ("name", "reason"),
    [("unequal", "it is not equal in PyTorch"), ("written_view", "writes through this view")],
)
def test_a_candidate_that_differs_in_pytorch_is_rejected(shared, suite, name, reason):
    assert not any(one and "aten::" in one["summary"] for one in workarounds(suite[name]))
    issues = (shared.path / "first" / name).glob("repro/*/issue.md")
    assert any(reason in issue.read_text() for issue in issues)


def test_trials_are_cached_and_leave_the_models_own_results_alone(shared, suite):
    names = ("scan", "two_at_once", "unequal")
    again = shared.build(*names, flags=("--target", "mock"))
    assert work(again) == (False, 0, 0)
    assert [again["models"][name]["findings"] for name in names] == [
        suite[name]["findings"] for name in names
    ]
    plain = shared.build("scan/model.py", flags=TRY[:-1])
    assert (work(plain), workarounds(plain)) == ((False, 0, 0), [None])


def test_an_edit_makes_the_comparison_again(shared, suite):
    """The inputs' values are in no export's key, and decide whether a candidate is equal."""
    for scale, verified in ((1, True), (0, False)):
        inputs = f"1 / (torch.arange(7.)[:, None] + torch.arange(1, 8)) + {scale} * torch.eye(7)"
        shared.write("edited.py", module("x: torch.linalg.inv(x)", inputs=inputs))
        found = workarounds(shared.build("edited.py", "--try-workarounds"))
        assert {bool(one and one["verified"]) for one in found} == {verified}


def test_a_spent_budget_keeps_the_result_and_the_next_build_goes_on(shared, suite):
    shared.write("slow.py", net("x.cummax(0).values"))
    result = shared.build("slow.py", "--workaround-budget", "0", flags=TRY)
    assert (failures(result), workarounds(result)) == ([("unsupported", "block.suspect")], [None])
    assert (result["complete"], result["workarounds"]["complete"]) == (True, False)
    assert "before the time budget ran out" in result["findings"][0]["advice"]["text"]
    result = shared.build("slow.py", flags=TRY)
    assert (work(result)[:2], workarounds(result)[0]["verified"]) == ((True, 1), True)


def test_an_edit_during_the_search_is_not_credited_to_a_candidate(shared, suite):
    """The model stands in for its author: it edits its own file when it is loaded to be compared."""
    edit = """
    if os.path.exists("loaded") or not open("loaded", "w"):
        import pathlib
        file = pathlib.Path(__file__)
        file.write_text(file.read_text().replace("x.lg" + "amma()", "x.abs()"))
    """
    marker = str(shared.path / "loaded")
    shared.write("racing.py", net("x.lgamma()", load=edit.replace('"loaded"', repr(marker))))
    result = shared.build("racing.py", flags=TRY)
    assert (workarounds(result), result["workarounds"]["passed"]) == ([None], False)
    assert not result["workarounds"]["complete"]
