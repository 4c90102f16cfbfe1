"""What the reports, the advice, the reproducers and replay make of a model on several chips."""

import json
import re
import shlex
from functools import partial

import pytest
from msgspec.structs import replace

from tests.report.records import BLOBS, HOSTILE, blob, failing, model, passing, run_of, write
from tests.report.sharded import GIB, REDUCE, SHARDINGS, account, refused, sharded, weight
from tests.runs.samples import retooled, ttchop
from tests.workspace import Workspace
from ttchop.config.specs import with_options
from ttchop.errors import InputError
from ttchop.privacy.gate import redacted
from ttchop.records.options import Options
from ttchop.records.sharding import UNUSED_SPECS, OpSharding
from ttchop.records.verdict import Program
from ttchop.replay.recorded import RecordedTest, read_case
from ttchop.replay.retest import options_for
from ttchop.report import terminal
from ttchop.report.advice import advice_on
from ttchop.report.coverage import coverage
from ttchop.report.fitting import ways_to_fit
from ttchop.report.json import run_json
from ttchop.report.junit import junit_xml

MACHINE = 'p300, 2 chips as 1x2 ("batch", "model"), sharded by the model\'s own specs'
RESHAPE = "number of output elements (3072) doesn't match expected number of elements (12288)"
ALL_SLICE = "'sdy.all_slice' op operates on axis \"_axis_1\" which is already bound by a parent"


def printed(analysis):
    return terminal.render(run_of(analysis), None, colour=False)


def commands(text):
    """The words of each command in some advice, after the model."""
    return [" ".join(shlex.split(found)[1:]) for found in re.findall("`ttchop build ([^`]*)`", text)]


def advice(analysis):
    return advice_on(analysis.findings[0], analysis).text


def test_the_terminal_gives_the_machine_and_what_the_sharding_costs():
    lines = [" ".join(line.split()) for line in printed(sharded()).split("\n")]
    assert f"Machine {MACHINE}" in lines
    assert "all_reduce block.suspect model.py:14 80 2.0 MiB" in lines
    assert "Collectives 80 calls, on 160.0 MiB of each chip's tensors" in lines
    assert "Replicated embed (2.0 GiB)" in lines
    assert any(line.startswith("Memory on each chip, 10.0 GiB of weights") for line in lines)
    assert not re.search("Machine|Collectives|each chip", printed(passing()))


def test_a_graph_that_did_not_compile_is_not_said_to_have_no_collectives():
    assert re.search("Collectives +none", printed(sharded(collectives=())))
    assert re.search("Collectives +not known", printed(refused()))


def test_the_json():
    found = run_json(run_of(sharded("lb-blackhole", (2, 4))))
    assert found["machine"] == {"name": "lb-blackhole", "chips": 8, "mesh": [2, 4]}
    assert found["collectives"] == [
        {"op": "all_reduce", "module": "block.suspect", "source": "model.py:14", "count": 80, "bytes": 2**21}
    ]
    replicated = [{"name": "embed", "bytes": 2 * GIB}]
    assert found["sharding"] == {"axes": ["batch", "model"], "source": "specs", "replicated": replicated}
    assert run_json(run_of(refused()))["findings"][0]["shardings"] == [one.text for one in SHARDINGS]


@pytest.mark.parametrize(
    ("name", "machine"), [(None, None), ("n150", {"name": "n150", "chips": 1, "mesh": [1, 1]})]
)
def test_the_json_of_one_chip(name, machine):
    found = run_json(run_of(passing(options=Options(machine=name))))
    assert (found["machine"], found["sharding"], found["collectives"]) == (machine, None, [])


def test_every_report_names_the_shardings_and_none_says_one_chip(tmp_path):
    run = run_of(refused())
    out = write(tmp_path, run)
    texts = [path.read_text() for path in (out / "summary.md", *out.glob("repro/*/issue.md"))]
    for text in [*texts, printed(refused()), junit_xml(run).decode()]:
        assert SHARDINGS[0].text in text
        assert "p300, 2 chips as 1x2" in text
        assert not re.search("1 chip|pass one by one", text)
    modules = json.loads((out / "unique_modules.json").read_text())
    assert modules["metadata"]["device_mesh"] == "mock, p300 1x2, 2 chips"
    assert modules["modules"][-1]["failed_ops"][0]["op_name"] == "stablehlo.cbrt"


def test_op_coverage_counts_no_op_of_a_sharded_graph():
    assert coverage([model(sharded()), model(refused())]) == []


def one_chip(*flags, **fields):
    return failing(command=("ttchop", "build", "model.py", *flags), **{"notes": (UNUSED_SPECS,)} | fields)


def ways(analysis, gibibytes, *weights):
    program = Program("", "graph", weights or (weight(gibibytes),), ())
    return ways_to_fit(account(gibibytes), program, analysis)


@pytest.mark.parametrize(
    ("gibibytes", "machines"), [(40, ["p300"]), (60, ["qb2-blackhole"]), (131, ["lb-blackhole"]), (2000, [])]
)
def test_a_model_too_large_for_one_chip_is_sent_to_the_smallest_machine_that_could_hold_it(
    gibibytes, machines
):
    assert commands(ways(one_chip(), gibibytes)) == [f"--machine {name}" for name in machines]


def test_the_command_for_a_machine_has_nothing_that_a_machine_refuses():
    flags = ["--all-modules", "--depth", "fit", "--arch", "blackhole", "--machine", "p150"]
    assert commands(ways(one_chip(*flags), 40)) == ["--depth fit --machine p300"]


def test_a_model_without_specs_is_told_what_to_add():
    assert "load_shard_spec" not in ways(one_chip(), 40)
    assert "Define load_shard_spec" in ways(one_chip(notes=()), 40)


def test_data_parallel_is_no_way_to_fit():
    command = ("ttchop", "build", "model.py", "--machine", "p300", "--parallel", "data")
    assert commands(ways(sharded(source="data", command=command), 40)) == ["--machine p300"]


def test_replicated_weights_are_named_only_if_splitting_them_could_do():
    helps = ways(sharded(), 34, weight(48, (1,), ()), weight(10))
    assert "all of embed (2.0 GiB)" in helps
    assert "about 30.0 GiB" in helps
    assert commands(helps) == ["--machine qb2-blackhole --mesh 1x4"]
    assert "embed" not in ways(sharded(), 42, weight(80, (1,), ()), weight(2))


def test_more_chips_are_not_proposed_for_weights_that_stay_whole():
    assert commands(ways(sharded(), 41, weight(2, (1,), ()), weight(40))) == []


@pytest.mark.parametrize(
    ("machine", "message", "heads", "proposed"),
    [
        ("qb2-blackhole", RESHAPE, 6, ["--machine qb2-blackhole --mesh 2x2"]),
        ("lb-blackhole", RESHAPE, 6, ["--machine qb2-blackhole --mesh 2x2"]),
        ("n300-llmbox", RESHAPE, 6, ["--machine n300"]),
        ("p300", RESHAPE, 3, []),
        (
            "lb-blackhole",
            "Could not apply propagated tensor shardings",
            4,
            ["--machine lb-blackhole --mesh 2x4"],
        ),
        ("lb-blackhole", ALL_SLICE, 4, ["--machine lb-blackhole --mesh 2x4"]),
    ],
)
def test_heads_that_do_not_divide_get_a_mesh_on_which_they_do(machine, message, heads, proposed):
    met = (OpSharding("result", (1, heads, 2, 64), ((), (1,), (1,), ())),)
    text = advice(refused(machine, message=message, shardings=met))
    assert commands(text) == proposed
    assert f"a dimension of {heads} is split" in text


def test_without_shardings_no_mesh_is_proposed():
    text = advice(refused("lb-blackhole", message=RESHAPE, shardings=()))
    assert commands(text) == []
    assert "replicate the weights" in text


def test_a_collective_permute_is_laid_to_the_specs():
    text = advice(refused(message="lowering for CollectivePermuteOp is not implemented yet"))
    assert "over the same axis" in text


def test_any_other_failure_is_sent_to_one_chip_of_the_same_kind():
    flags = ("--depth", "fit", "--machine", "n300-llmbox", "--mesh", "2x4", "--parallel", "tensor")
    analysis = refused("n300-llmbox", command=("ttchop", "build", "model.py", *flags))
    assert commands(advice(analysis)) == ["--depth fit --arch wormhole"]
    assert "`ttchop build model.py --depth fit --arch wormhole`" in printed(analysis)  # on one line
    assert commands(advice(failing())) == []


def test_the_cpu_target_is_left_for_one_that_tests_ops():
    analysis = refused(command=("ttchop", "build", "model.py", "--target", "cpu", "--machine", "p300"))
    assert commands(advice(retooled(analysis, target="cpu"))) == [
        "--target mock --depth compile --arch blackhole"
    ]


def test_one_chip_is_not_given_the_experts_that_need_several():
    command = ("ttchop", "build", "hf:org/moe", "--arg", "experts=tt_moe", "--machine", "p300")
    text = advice(refused(command=command))
    assert commands(text) == ["--arg experts=tt_dense --arch blackhole"]
    assert "folder" not in text


def test_a_reproducer_keeps_the_mesh_and_has_no_script_for_one_chip(tmp_path):
    (folder,) = write(tmp_path, run_of(refused("lb-blackhole", (2, 4)))).glob("repro/*")
    case, text = read_case(folder)
    assert (case.options.machine, case.program.mesh) == ("lb-blackhole", (2, 4))
    assert case.program.inputs[0].spec == ((1,),)
    assert b'<["_axis_0"=2, "_axis_1"=4]>' in text
    assert not (folder / "repro_torch.py").exists()
    issue = (folder / "issue.md").read_text()
    assert "There is no PyTorch script" in issue
    assert '| `("model",)` |' in issue
    assert "result-presharded=1" in (folder / "ttmlir-opt.sh").read_text()


def test_the_ttnn_pipeline_is_told_the_mesh(tmp_path):
    analysis = refused("lb-blackhole", (2, 4))
    test = analysis.tests["root"]
    tests = {"root": replace(test, verdict=replace(test.verdict, stage="ttir"))}
    (script,) = write(tmp_path, run_of(replace(analysis, tests=tests))).glob("repro/*/ttmlir-opt.sh")
    assert "mesh-shape=2,4" in script.read_text()


def test_a_copy_with_stand_ins_keeps_the_shardings():
    analysis = refused()
    test = analysis.tests["root"]
    own = BLOBS[test.program.text].decode()
    own = own.replace("    %0", "    %c = stablehlo.constant dense<3.7e-01> : tensor<f32>\n    %0", 1)
    analysis = replace(analysis, tests={"root": replace(test, program=replace(test.program, text=blob(own)))})
    run, read = redacted(run_of(replace(analysis, collectives=(REDUCE,))), BLOBS.get)
    copy = run.models[0].analysis
    program = copy.tests["root"].program
    assert read(program.text).decode() == own.replace("3.7e-01", "5.000000e-01")
    assert (program.mesh, program.inputs) == (test.program.mesh, test.program.inputs)
    assert (copy.sharding, copy.collectives) == (analysis.sharding, (REDUCE,))
    assert (copy.findings[0].stand_ins, copy.findings[0].shardings) == (True, SHARDINGS)


def replayed_with(analysis, **flags):
    program = analysis.tests["root"].program
    recorded = RecordedTest(program, BLOBS[program.text], analysis.options, "unsupported", "")
    options = options_for(recorded, partial(with_options, changes=flags))
    return options.machine, options.arch


def test_replay_takes_the_recorded_machine_or_another_with_that_mesh():
    assert replayed_with(refused()) == ("p300", None)
    assert replayed_with(refused(options=Options(machine="p300", arch="blackhole")), machine="n300") == (
        "n300",
        None,
    )
    assert replayed_with(failing(options=Options(machine="p150")), arch="wormhole") == (None, "wormhole")


@pytest.mark.parametrize(
    ("analysis", "flags", "said"),
    [
        (refused(), {"machine": "p150"}, "a mesh of 1x2. Give --machine n300 or p300."),
        (refused(), {"machine": "lb-blackhole"}, "a mesh of 1x2. Give --machine n300 or p300."),
        (refused(), {"arch": "wormhole"}, "Give --machine n300."),
        (refused(options=Options()), {}, "Give --machine n300 or p300."),
        (failing(), {"machine": "p300"}, "is for one chip. Give --machine n150 or p150."),
    ],
)
def test_replay_refuses_a_machine_without_the_programs_mesh(analysis, flags, said):
    with pytest.raises(InputError, match=re.escape(said)):
        replayed_with(analysis, **flags)


def test_replay_refuses_a_program_whose_mesh_was_edited(tmp_path):
    (program,) = write(tmp_path / "out", run_of(refused())).glob("repro/*/stablehlo.mlir")
    program.write_text(program.read_text().replace('"_axis_1"=2', '"_axis_1"=4'))
    done = ttchop("replay", program.parent, "--cache-dir", tmp_path / "store")
    assert (done.code, "no longer has the mesh" in done.err) == (2, True)


@pytest.mark.slow
def test_a_pass_on_another_machine_does_not_show_a_failure_gone(tmp_path):
    analysis = refused("n300", options=Options(machine="n300", target="mock", depth="compile"))
    (folder,) = write(tmp_path / "out", run_of(analysis)).glob("repro/*")
    done = Workspace(tmp_path).ttchop("replay", folder, "--machine", "p300", "--json", code=3)
    (program,) = done.json()["programs"]
    assert program["now"] == "compiled"
    assert program["doubt"] == "it was found on n300, and replayed on p300"


@pytest.mark.slow
def test_the_page_draws_each_chip_and_links_the_collectives(visit):
    from tests.report.pages import expect, selected

    page = visit(sharded("galaxy-bh", axes=(HOSTILE, None)))
    chips = page.locator(".chips td")
    expect(chips).to_have_count(32)
    expect(chips.last).to_contain_text(re.compile(r"chip 31\s+11.0 GiB\s+34.5% full"))
    expect(page.get_by_role("rowheader")).to_have_count(4)
    expect(page.locator(".chips caption")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator("#replicated")).to_contain_text("embed")
    page.locator("#collectives a").click()
    expect(selected(page)).to_have_text("block.suspect")
    expect(page.locator(".ops .outcome")).to_have_text(["not tested alone"])
