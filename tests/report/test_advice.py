"""The advice on a finding: its owner, its words, and every place that shows it."""

import ast
import json
import re

import pytest
from msgspec.structs import replace

from tests.report.records import HOSTILE, failing, finding, hostile, run_of, tested, write
from ttchop.engine.caches import keys
from ttchop.own_code import covered_modules
from ttchop.privacy.paths import name_only, without_local_paths
from ttchop.records.kinds import KINDS
from ttchop.records.memory import Memory
from ttchop.records.options import ModelSpec, Options
from ttchop.records.run import Provenance, Snippet, WorkaroundSearch
from ttchop.records.verdict import Argument, AtenCall, Comparison, Divergence, Tensor
from ttchop.records.workaround import Candidate, Cost, Rejection, Workaround
from ttchop.report import terminal
from ttchop.report.advice import advice_on
from ttchop.report.fitting import ways_to_fit
from ttchop.report.json import run_json
from ttchop.workarounds.candidates import candidates
from ttchop.workarounds.source import source_of
from ttchop_cache import digest

GIB = 2**30
SCAN = Candidate("shifted_maxima", "cummax.default")
EXPORT = {"op": None, "stage": None, "tests": ()}


def case(kind, verdict=None, shape=(4,), **fields):
    """An analysis whose one finding is of this kind, with these fields in its verdict."""
    test = tested("cbrt", kind=kind)
    program = replace(test.program, inputs=(Tensor(shape, "f32"),))
    test = replace(test, program=program, verdict=replace(test.verdict, **verdict or {}))
    found = finding(**{"kind": kind, "fails": KINDS[kind].fails, "stage": test.verdict.stage} | fields)
    return failing(tests=failing().tests | {"cbrt": test}, findings=(found,))


def account(peak, op, half=None):
    sizes = {"peak_bytes": peak * GIB, "op_bytes": op * GIB, "bfloat16_bytes": (half or peak) * GIB}
    return {"memory": Memory(dram_bytes=32 * GIB, usable_bytes=31 * GIB, weights_bytes=0, **sizes)}


def advice(analysis):
    return advice_on(analysis.findings[0], analysis)


def tried(analysis=None, candidate=SCAN, **fields):
    """An analysis whose first finding has a workaround."""
    analysis = analysis or failing()
    found = Workaround(
        **{
            "candidate": candidate,
            "code": digest((source_of(candidate) or "").encode()),
            "comparison": Comparison("export", True, 1.0, 0.0),
            "evidence": "ran",
            "before": Cost(ops=1),
            "after": Cost(ops=34, op_bytes=2**14, peak_bytes=2**20),
        }
        | fields
    )
    name = analysis.findings[0].id
    rejected = {name: (Rejection(Candidate("decomposition", "cummax.default"), HOSTILE),)}
    return replace(
        analysis, workarounds=WorkaroundSearch(found={name: found}, rejected=rejected, evidence="ran")
    )


OWNERS = {
    "before TTIR": (case("unsupported"), "tt-mlir", "cannot lower"),
    "a crash of the compiler": (case("crash", stage="ttir"), "tt-mlir", "died"),
    "a crash of the runtime": (case("crash"), "tt-metal", "died"),
    "refused at run time": (case("runtime_error"), "tt-metal", "refuses"),
    "no room in L1": (
        case("out_of_memory", message="beyond max L1 size"),
        "tt-metal",
        "L1 memory of one core",
    ),
    "too many weights": (
        case("out_of_memory", account(80, 1), op="graph"),
        "model",
        "weights and activations",
    ),
    "a huge tensor": (case("out_of_memory", account(64, 64), (2**34,)), "model", "One op's tensors"),
    "padding": (case("out_of_memory", account(64, 64)), "tt-mlir", "pads the last two axes"),
    "a fallback": (case("cpu_fallback", **EXPORT), "tt-xla", "--allow-fallback"),
    "a trace error": (case("trace_error", **EXPORT), "tt-xla", "cannot be traced"),
    "a slow export": (
        case("timeout", **EXPORT, message="the export gave no answer"),
        "tt-xla",
        "--export-timeout",
    ),
    "a wrong export": (case("mismatch", numbers=Comparison("export", False)), "tt-xla", "before any of"),
    "a wrong kernel": (
        case("mismatch", {"divergence": Divergence("one call")}),
        "tt-metal",
        "numbers differ",
    ),
    "a wrong lowering": (
        case("mismatch", {"divergence": Divergence("lowering")}),
        "tt-mlir",
        "numbers differ",
    ),
    "only together": (case("runtime_error", op="graph", tests=("stem",)), "tt-metal", "pass one by one"),
    "a dynamic size": (
        case("unsupported", message="TT_FATAL: Dynamic dimensions not supported"),
        "tt-mlir",
        "torch.where",
    ),
    "undecided": (case("inconclusive"), "tt-metal", "nothing to report"),
}


@pytest.mark.parametrize("name", OWNERS)
def test_the_stage_that_failed_gives_the_owner(name):
    analysis, owner, words = OWNERS[name]
    assert (advice(analysis).owner, words in advice(analysis).text) == (owner, True)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_has_advice_in_every_output(tmp_path, kind):
    analysis = case(kind)
    given, run = advice(analysis), run_of(analysis)
    assert given.meaning and given.steps
    assert run_json(run)["findings"][0]["advice"] == {
        "text": given.text,
        "owner": given.owner,
        "workaround": None,
    }
    folder = write(tmp_path, run)
    files = [folder / "summary.md", folder / "analysis_report.html", *folder.glob("repro/*/issue.md")]
    for text in (terminal.render(run, folder, False), *(file.read_text() for file in files)):
        words = re.sub(r"\\|&#39;|'", "", " ".join(text.split()))
        assert all(one.replace("'", "") in words for one in (given.meaning, given.steps[0], given.owner))


@pytest.mark.parametrize(("half", "advised"), [(20, True), (40, False)])
def test_bfloat16_is_advised_only_where_it_could_fit(half, advised):
    assert ("--dtype bfloat16" in advice(case("out_of_memory", account(80, 1, half))).text) == advised


@pytest.mark.parametrize("abs_test", [{}, {"abs": tested("abs", kind="inconclusive")}])
def test_ops_are_said_to_pass_alone_only_if_each_did(abs_test):
    """The cpu target tests no op alone, and any target may leave one undecided."""
    analysis = case("runtime_error", op="graph", tests=("stem",))
    tests = {key: test for key, test in analysis.tests.items() if key != "abs"} | abs_test
    assert "one by one" not in advice(replace(analysis, tests=tests)).text


def test_a_failure_with_a_ticket_is_not_to_be_reported_again():
    analysis = failing()
    assert advice_on(finding(), analysis).filing.endswith("tenstorrent/tt-mlir/issues")
    assert advice_on(finding(), analysis, {finding().id: "#1"}).filing == "Owner: tt-mlir."


def test_the_switch_of_transformers_is_named_without_a_search():
    found = finding(kind="trace_error", **EXPORT, source="transformers/integrations/moe.py:422")
    analysis = failing(findings=(found,), provenance=Provenance(packages={"transformers": "5.0"}))
    assert 'experts_implementation="tt_dense"' in advice(analysis).text


@pytest.mark.parametrize(
    ("analysis", "methods"),
    [
        (case("unsupported"), ["decomposition", "other_dtype", "compile_options"]),
        (case("cpu_fallback", **EXPORT), ["decomposition"]),
        (case("trace_error", **EXPORT, aten=AtenCall("aten::add_", "Tensor")), []),
        (
            case(
                "out_of_memory",
                aten=AtenCall("aten::mm", "default", (Argument("tensor", None, (64, 8), "int8"),)),
            ),
            [*["in_chunks"] * 2, "decomposition", "in_bfloat16", *["compile_options"] * 3],
        ),
    ],
)
def test_candidates_follow_from_the_op_and_the_kind(analysis, methods):
    found = candidates(analysis.findings[0], analysis)
    assert [one.method for one in found] == methods
    assert all(ast.parse(source_of(one)) for one in found)


def test_editing_the_advice_flushes_no_cache():
    keyed = covered_modules(["ttchop.engine", *keys.export_code(ModelSpec(), "dynamo")])
    assert not [name for name in keyed if name.startswith("ttchop.report")]


def test_a_workaround_is_written_with_its_use_and_its_cost(tmp_path):
    run = run_of(tried())
    (shown,) = [one["advice"]["workaround"] for one in run_json(run)["findings"]]
    text = (write(tmp_path, run) / shown["file"]).read_text()
    assert shown["verified"] and text.endswith(source_of(SCAN))
    for words in ("model = workaround.apply(model)", "34 StableHLO ops in place of 1", "peak is 1.0 MiB"):
        assert words in text.replace("\n# ", " ")
    assert f"Workaround (verified): {shown['summary']}" in terminal.render(run, tmp_path, False)
    assert f"({shown['file']})" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize("fields", [{"doubt": "it was only compiled"}, {"code": digest(b"older code")}])
def test_only_the_code_that_passed_is_called_verified(tmp_path, fields):
    run = run_of(tried(**fields))
    (shown,) = [one["advice"]["workaround"] for one in run_json(run)["findings"]]
    assert not shown["verified"] and "# Not verified." in (write(tmp_path, run) / shown["file"]).read_text()
    assert "With 1 workaround (1 not verified)" in terminal.render(run, None, False)


def test_a_method_of_a_later_release_gives_no_file(tmp_path):
    run = run_of(tried(candidate=Candidate("unheard_of")))
    assert run_json(run)["findings"][0]["advice"]["workaround"] is None
    assert not list(write(tmp_path, run).rglob("workaround.py"))


def test_users_text_in_a_workaround_stays_a_comment(tmp_path):
    analysis = hostile().analysis
    analysis = replace(analysis, findings=(replace(analysis.findings[0], source=f"coding:rot13 {HOSTILE}"),))
    (file,) = write(tmp_path, run_of(tried(analysis, doubt=HOSTILE))).rglob("workaround.py")
    assert ast.dump(ast.parse(file.read_bytes())) == ast.dump(ast.parse(source_of(SCAN)))


def issue(folder, analysis):
    (file,) = write(folder, run_of(analysis)).glob("repro/*/issue.md")
    return file.read_text()


FORGE = ["Describe the bug", "Steps to reproduce the issue", "Expected behavior"]
METAL = ["Component / Area", "Observed", "Expected", "Steps (exact commands)", "Input data", "Frequency"]


@pytest.mark.parametrize(
    ("name", "headings"), [("before TTIR", FORGE), ("a fallback", FORGE), ("refused at run time", METAL)]
)
def test_an_issue_has_the_fields_of_its_owners_template(tmp_path, name, headings):
    analysis, owner, _ = OWNERS[name]
    packages = Provenance(packages={"transformers": "5.27.0"})
    text = issue(tmp_path, replace(analysis, system="Debian 12", provenance=packages))
    assert re.findall(r"^## (.*)", text, re.M)[: len(headings)] == headings
    assert "aten::cbrt" in text.partition("\n")[0] and re.search(r"`4xf(loat)?32`", text)
    for part in (
        f"github.com/tenstorrent/{owner}/issues",
        "| OS | Debian 12 |",
        "| transformers | `5.27.0` |",
    ):
        assert part in text


def test_an_issue_has_no_local_path(tmp_path):
    home = "/home/ann lee/work"
    said = f'File "{home}/model.py", line 3\nFile "{home}/env/lib/python3.11/site-packages/torch/x.py"'
    found = finding(message=f"cannot open '{home}/w.bin'", trace=said, source="../../ann/lib.py:3")
    analysis = failing(
        findings=(found,),
        command=("ttchop", "build", "m.py", "--plugin", f"{home}/libtt.so", "--arg", f"data={home}/in.txt"),
        options=Options(share_values=True),
        notes=("During the build, /home/ann/data.bin changed.",),
        snippets={found.source: Snippet(3, (f'load("{home}/w.bin")',))},
    )
    text = issue(tmp_path, tried(analysis, doubt="see /home/ann/log.txt"))
    assert not re.search(r"\bann\b|/home|/work", text)
    for kept in ('File "torch/x.py"', "--plugin libtt.so --arg data=in.txt", 'load("w.bin")', "lib.py:3"):
        assert kept in text


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        (
            "TT_FATAL @ /build/me/tt-metal/tt_metal/impl/bank.cpp:430: x",
            "TT_FATAL @ tt_metal/impl/bank.cpp:430: x",
        ),
        ("in /tmp/abc/lib.so(+0x3a) and /var/x/", "in lib.so(+0x3a) and x"),
        ("https://example.com/a/b, a / b, x/y/z.py, 1/2/3, // a", None),
    ],
)
def test_only_absolute_paths_are_cut(text, cleaned):
    assert without_local_paths(text) == (cleaned or text)


def test_a_word_within_the_models_folder_stays():
    words = ["zoo/model.py::load", "hf:org/name", "seq=64"]
    assert list(map(name_only, words)) == words


def hidden():
    """A model with a workaround, behind which there is another failure."""
    behind = finding(id="second", kind="runtime_error", tests=("second",), behind=("unsupported-cbrt",))
    analysis = tried()
    more = {"hidden": (behind,), "tests": {"second": tested("sine", kind="runtime_error")}}
    return replace(
        analysis, workarounds=replace(analysis.workarounds, **more, evidence=None, failures_left=1)
    )


def test_a_hidden_failure_has_a_reproducer_and_changes_no_module(tmp_path):
    with_it, without = write(tmp_path / "a", run_of(hidden())), write(tmp_path / "b", run_of(failing()))
    assert "stablehlo.sine" in (with_it / "repro/second/stablehlo.mlir").read_text()
    assert "model.py --try-workarounds" in (with_it / "repro/second/issue.md").read_text()
    modules = [json.loads((one / "unique_modules.json").read_text()) for one in (with_it, without)]
    assert modules[0] == modules[1]
    assert "runtime_error (hidden)" in terminal.render(run_of(hidden()), None, False)


@pytest.mark.slow
def test_a_card_shows_the_advice_and_opens_the_workaround(visit):
    from tests.report.pages import expect

    page = visit(hidden())
    expect(page.locator("#workarounds")).to_contain_text("1 failure had been hidden behind others")
    first, second = page.locator(".finding").all()
    expect(first.locator(".advice .badge")).to_have_text("verified")
    expect(first.locator(".advice >> text=report it there")).to_have_attribute(
        "href", re.compile("tt-mlir/issues$")
    )
    expect(first.locator(".advice li")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(second.locator("header .badge").last).to_have_text("hidden")
    first.locator(".advice a").first.click()
    expect(page.locator("#viewer")).to_contain_text("def apply(model")


@pytest.mark.parametrize(
    ("weights", "peak", "given", "named"),
    [
        (50, 51, None, ["bfp_bf8", "27.6 GiB or more"]),
        (80, 81, None, ["bfp_bf4"]),
        (42, 43, "bfp_bf8", ["bfp_bf4"]),
        (40, 41, "bfp_bf4", ["No dtype"]),
        (200, 201, None, ["No dtype"]),
        (1, 60, None, ["smaller batch", "leave 30.0 GiB"]),
    ],
)
def test_advice_on_a_large_graph_names_only_what_could_make_it_fit(weights, peak, given, named):
    memory = replace(account(peak, 1)["memory"], weights_bytes=weights * GIB)
    program = replace(tested("cbrt").program, inputs=(Tensor((4,), "f32"), Tensor((9,), "bf16", "parameter")))
    options = Options(compile_options={"experimental_weight_dtype": given} if given else {})
    text = ways_to_fit(memory, program, failing(options=options))
    assert all(words in text for words in named)
    assert not [way for way in ("bfp_bf8", "bfp_bf4", "smaller batch") if way in text and way not in named]


@pytest.mark.parametrize(
    ("role", "plugin", "stage", "doubted"),
    [
        ("parameter", "jax-tt-plugin 0.1.0 (community build)", "compiled", True),
        ("constant", "libtt.so", "ttir", True),
        ("input", "libtt.so", "compiled", False),
        ("parameter", "libtt.so", "stablehlo", False),
        ("parameter", "pjrt-plugin-tt 1.4.0", "compiled", False),
    ],
)
def test_a_failure_on_weights_alone_may_be_libtts(role, plugin, stage, doubted):
    analysis = case("runtime_error", stage=stage)
    test = analysis.tests["cbrt"]
    test = replace(test, program=replace(test.program, inputs=(Tensor((4,), "f32", role),)))
    toolchain = replace(analysis.toolchain, plugin=plugin)
    analysis = replace(analysis, tests=analysis.tests | {"cbrt": test}, toolchain=toolchain)
    assert ("all weights or constants" in advice(analysis).meaning) == doubted
