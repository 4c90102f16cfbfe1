"""Real numbers, through the command. These run only where TTCHOP_TEST_SIMULATOR names a Blackhole's."""

import pytest

from tests.engine.project import Project, work
from tests.privacy.canaries import found_in
from tests.sim import models
from tests.sim.conftest import needs_simulator
from ttchop.targets.ttnn_wheel import simulator_in, wheel_in

pytestmark = [pytest.mark.slow, needs_simulator]


@pytest.fixture(scope="module")
def simulating(simulator_home, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("simulating"))
    project.env["TTCHOP_HOME"] = str(simulator_home)
    return project


def build(project, source, *flags, code=0):
    project.write("model.py", source)
    return project.build("model.py", "--target", "sim", "--dir", "ttchop-out", *flags, code=code, flags=())


@pytest.mark.parametrize(
    ("source", "op", "said", "shown"),
    [
        (
            models.POW_OF_NAN,
            "power",
            "ttnn.pow_tensor, which is wrong on its own",
            "64 of 1024 values differ",
        ),
        (models.GATHER_ABOVE_2048, "gather", "ttnn.matmul, which rounds whole numbers", "PCC is 0.7"),
    ],
)
def test_a_public_bug_is_found_and_its_script_shows_it_alone(
    simulating, simulator_home, source, op, said, shown
):
    team = simulating.path / f"team-{op}"
    [finding] = build(simulating, source, "--remote-cache", team, code=1)["findings"]
    exec(source, names := {})
    own = [names["get_inputs"]()[1].numpy().tobytes()[-64:]]
    assert found_in(team, own) == found_in(simulating.path / "ttchop-out/repro", own) == {}
    simulating.ttchop("report", "latest", "--dir", "ttchop-out", "--share-values")
    assert (finding["kind"], finding["op"], finding["modules"]) == (
        "mismatch",
        f"stablehlo.{op}",
        ["block.suspect"],
    )
    assert f"It starts at {said}" in finding["message"]
    variables = {
        "TT_METAL_SIMULATOR": simulator_in(simulator_home, "blackhole"),
        "TT_METAL_CACHE": simulating.path,
    }
    script = f"ttchop-out/{finding['repro']}/repro_ttnn.py"
    command = [
        "env",
        *(f"{name}={value}" for name, value in variables.items()),
        wheel_in(simulator_home).python,
    ]
    assert f"result 0: MISMATCH: {shown}" in simulating.run(*command, "-I", script, code=1).out
    assert "fails the same way" in simulating.ttchop("replay", f"ttchop-out/{finding['repro']}", code=1).out


def test_a_bias_that_the_kernel_for_decoding_scales_is_found_at_level_1(simulating):
    flags = ("--dtype", "bfloat16", "--option", "optimization_level=1")
    [finding] = build(simulating, models.BIASED_DECODE, *flags, code=1)["findings"]
    assert (finding["kind"], finding["modules"]) == ("mismatch", ["block.suspect"])
    assert (
        "starts at ttnn.scaled_dot_product_attention_decode, which is wrong on its own" in finding["message"]
    )


def test_a_wrong_call_that_no_result_shows_gets_a_note(simulating):
    result = build(simulating, models.POW_OF_NAN.replace("a.pow(b)", "a.pow(b)[1:4]"))
    assert result["evidence"] == "matched"
    assert "In block.suspect at model.py:7, ttnn.pow_tensor is wrong on the model's activations" in str(
        result["notes"]
    )


def test_integers_are_gathered_exactly(simulating):
    assert build(simulating, models.GATHER_OF_INTEGERS)["evidence"] == "matched"


def test_a_transformer_matches_pytorch_whole_and_a_second_build_simulates_nothing(simulating):
    result = build(simulating, models.TRANSFORMER)
    assert (result["evidence"], result["findings"], result["complete"]) == ("matched", [], True)
    [graph] = simulating.analysis()["units"][0]["graphs"]
    assert [level["passed"] for level in graph["numbers"]] == [True, True] and graph["numbers"][1][
        "pcc"
    ] > 0.9999
    assert work(build(simulating, models.TRANSFORMER)) == (False, 0, 0)
    assert work(build(simulating, models.TRANSFORMER, "--sim-budget", "0")) == (True, 0, 0)


@pytest.mark.full
def test_a_sharded_llama_matches_with_its_chips_in_lockstep(simulating):
    result = build(simulating, models.SHARDED_LLAMA, "--machine", "qb2-blackhole")
    assert (result["evidence"], result["findings"]) == ("matched", [])
    assert {"all_reduce", "distributed_rms_norm"} <= {one["op"] for one in result["collectives"]}


def test_doctor_adds_two_tensors_on_it(simulating):
    [check] = (
        one for one in simulating.ttchop("doctor", "--json").json()["checks"] if one["name"] == "simulator"
    )
    assert (check["state"], check["detail"][:39]) == ("ok", "an addition ran, with the right numbers")
