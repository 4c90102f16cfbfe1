"""`ttchop build --ray-models`. The nodes `one` and `two` have no torch, and `able` has."""

import pytest

from tests.engine.project import BAD, GOOD, Project, failures, net, work
from tests.store.builds import warnings_in
from tests.workspace import QUICK

pytestmark = pytest.mark.slow


@pytest.mark.full
def test_a_node_builds_the_models_that_are_the_same_there(lab, tmp_path):
    project = Project(tmp_path)
    project.add("sound", net(GOOD))
    project.add("fails", net(BAD))
    project.add("by_variable", net(f"{BAD} if os.getenv('ON_THIS_MACHINE') else {GOOD}"))
    project.add("broken", "import not_there")
    lab.start("able", 1, with_torch=True)
    project.env["ON_THIS_MACHINE"] = "1"

    done = project.ttchop("build", *QUICK, "--ray", lab.address, "--ray-models", "--json", code=2)
    result = done.json()
    models = result["models"]
    assert [line for line in result["explain"] if "node" in line] == [
        f"{name}: node able built it" for name in ("sound", "fails")
    ]
    made = models["sound"]["work"]  # the node may have come to the shared ops through another model
    assert (made["modules_exported"], made["ops_tested"] + made["ops_reused"]) == (1, 5)
    assert models["sound"]["passed"]
    assert failures(models["fails"]) == failures(models["by_variable"]) == [("unsupported", "block.suspect")]
    assert "No module named 'not_there'" in models["broken"]["error"]
    assert (
        project.path / "ttchop-out" / models["fails"]["findings"][0]["repro"] / "stablehlo.mlir"
    ).is_file()
    warnings = warnings_in(done.err)
    assert warnings[-1].endswith("between there and here, variable ON_THIS_MACHINE is now set")
    assert {line.split()[2] for line in warnings[:-1]} <= {"one", "two"}

    # What the node read is this machine's own manifest from now on.
    assert work(project.build("sound", "fails")) == (False, 0, 0)
    project.add("sound", net(BAD))
    assert failures(project.build("sound")["models"]["sound"]) == [("unsupported", "block.suspect")]
