"""One model for each kind of fault, run on the mock card."""

import pytest

from tests.engine.project import BAD, failures, net

pytestmark = pytest.mark.slow

# name -> model, and each kind of finding with words that its message must hold
CASES = {
    "sound": (net("-x"), {}),
    "no_lowering": (net(BAD), {"unsupported": "failed to legalize operation 'stablehlo.reduce_window'"}),
    "fallback": (net("torch.fmax(x, -x)"), {"cpu_fallback": "aten::fmax"}),
    "overload": (net("x.round(decimals=1)"), {"cpu_fallback": "aten::round.decimals"}),
    "behind_a_fallback": (
        net(f"-torch.fmax({BAD}, x)"),
        {"unsupported": "stablehlo.reduce_window", "cpu_fallback": "aten::fmax"},
    ),
    "tuples": (net("torch.linalg.inv(x[:3, :3])"), {"unsupported": "stablehlo.triangular_solve"}),
    "dynamic_shape": (
        net("x.masked_scatter(x > 0, -x)"),
        {"unsupported": "Dynamic dimensions not supported", "runtime_error": "data type DataType::INT32"},
    ),
    "trace_error": (net("-x[:1][-2:]"), {"trace_error": "Value out of range"}),
    "raises_in_a_generator": (
        net(
            "torch.utils.checkpoint.checkpoint(torch.neg, x, use_reentrant=False)",
            "import torch.utils.checkpoint",
        ),
        {"trace_error": "has no attribute 'xla'"},
    ),
    "sparse": (net("x.to_sparse() @ x"), {"trace_error": "no sparse", "cpu_fallback": "aten::_to_sparse"}),
    "export_aborts": (net("x.index_select(0, x[0].topk(3).indices)"), {"trace_error": "SIGABRT"}),
    "padded_beyond_dram": (
        net(
            "self.flags.cumsum(0, dtype=torch.int32)",
            init="self.register_buffer('flags', torch.ones(10_862_592).int())",
        ),
        {"out_of_memory": "44493176832 B"},
    ),
    "beyond_the_host": (
        net(
            "v = x.flatten()\nreturn (v.view(-1, 1, 1) * v.view(1, -1, 1) * v.repeat(16)).sum(2)",
            load="model.to('meta')",
        ),
        {"out_of_memory": "one op is too large, with a tensor of 68719476736 B"},
    ),
    "too_large_to_run_here": (
        net(
            "x.sum() * self.table",
            init="self.table = nn.Parameter(torch.empty(32768, 32768, device='meta'))",
            load="model.to('meta')",
        ),
        {"inconclusive": "beyond the host budget"},
    ),
    "not_in_this_plugin": (
        net("self.conv(x.view(1, 2, 2, 16, 16))", init="self.conv = nn.Conv3d(2, 32, 2, 2, bias=False)"),
        {"inconclusive": "is not linked in this libtt build"},
    ),
}
# Under torch.compile these are rewritten, or fail in another way.
LAZY = {
    "dynamic_shape",
    "trace_error",
    "raises_in_a_generator",
    "sparse",
    "export_aborts",
    "attribute_on_the_host",
}


def front_end_for(name):
    return "torch-xla" if name in LAZY else "dynamo"


@pytest.fixture(scope="module")
def results(shared):
    for name, (source, _) in CASES.items():
        shared.add(name, source, front_end=front_end_for(name))
    return shared.build(flags=("--target", "mock", "--depth", "fit"))["models"]


@pytest.mark.parametrize("name", CASES)
def test_each_fault_gets_its_kind_module_line_and_real_message(results, name):
    source, expected = CASES[name]
    findings = results[name]["findings"]
    assert {one["kind"] for one in findings} == set(expected)
    for kind, words in expected.items():
        assert any(words in one["message"] for one in findings if one["kind"] == kind)
    line = source[: source.index("class Block")].rstrip().count("\n") + 1
    for one in findings:
        assert [path.removesuffix(".conv") for path in one["modules"]] == ["block.suspect"]
        assert one["source"] == f"model.py:{line}"


@pytest.mark.parametrize("name", CASES)
def test_healthy_siblings_pass(results, name):
    statuses = results[name]["modules"]
    assert {statuses["stem"], statuses["block.before"]} <= {"success", "inherited_success"}


def test_evidence_is_never_stronger_than_the_test(results):
    shown = {
        name: (results[name]["passed"], results[name]["evidence"]) for name in ("sound", "not_in_this_plugin")
    }
    assert shown == {"sound": (True, "fits"), "not_in_this_plugin": (False, "compiled")}


def test_a_finding_is_named_for_its_op_and_not_the_overload(results):
    assert results["overload"]["findings"][0]["id"].startswith("cpu_fallback-round-")


def test_a_failed_export_has_its_own_status(results):
    assert results["trace_error"]["modules"]["block.suspect"] == "ir_export_failed"


def test_a_graph_that_torch_xla_cannot_write_fails_its_module_and_the_build_goes_on(project):
    project.write("model.py", net("x[torch.randperm(32, device=x.device)]"))
    result = project.build("model.py")
    assert failures(result) == [("trace_error", "block.suspect")]
    assert "cannot write the graph as StableHLO" in result["findings"][0]["message"]
    assert result["modules"]["block.before"] == "success"


@pytest.mark.parametrize(
    "names",
    [("sound", "no_lowering", "not_in_this_plugin"), pytest.param(tuple(CASES), marks=pytest.mark.full)],
    ids=["some", "all"],
)
def test_run_agrees_with_fit_and_leaves_it_nothing_to_test(shared, results, tmp_path, names):
    ran, fitted = (
        shared.build(*names, "--cache-dir", tmp_path, flags=("--target", "mock", "--depth", depth))["models"]
        for depth in ("run", "fit")
    )
    for name in names:
        for other in (results[name], fitted[name]):
            assert (ran[name]["modules"], ran[name]["findings"]) == (other["modules"], other["findings"])
        assert fitted[name]["work"]["ops_tested"] == 0
    assert [ran[name]["evidence"] for name in ("sound", "not_in_this_plugin")] == ["ran", "compiled"]


def test_compile_sees_a_tensor_that_is_too_large_but_not_an_ops_own_buffer(shared, results):
    padded, outer = shared.build("padded_beyond_dram", "beyond_the_host")["models"].values()
    assert (padded["passed"], padded["evidence"]) == (True, "compiled")
    assert set(failures(outer)) == {("out_of_memory", "block.suspect")}


def test_backward_findings_are_marked_as_such(project):
    top = f"""
        class Twisted(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return -x

            @staticmethod
            def backward(ctx, x):
                return {BAD}
    """
    project.add("forward", net("Twisted.apply(x)", top))
    project.add("backward", net("Twisted.apply(x)", top), backward=True)
    project.add("sound", net("x.tanh()"), backward=True)
    results = project.build()["models"]
    assert results["forward"]["passed"] and results["sound"]["passed"]
    found = [(one["kind"], one["modules"], one["backward"]) for one in results["backward"]["findings"]]
    assert found == [("unsupported", ["block.suspect"], True)]
    graphs = project.analysis(name="sound")["units"][0]["graphs"]
    assert [graph.get("backward", False) for graph in graphs] == [False, True]


def test_the_cpu_target_catches_an_export_that_differs_from_pytorch(project):
    project.add("sound", net("x.tanh()"))
    project.add("differs", net("x.tanh() if x.device.type == 'xla' else x.cos()"))
    done = project.ttchop("build", "--target", "cpu", "--json", code=1)
    sound, differs = done.json()["models"].values()
    assert (sound["passed"], sound["evidence"]) == (True, "export_matched")
    assert [(one["kind"], one["modules"]) for one in differs["findings"]] == [("mismatch", ["block.suspect"])]
    assert "no Tenstorrent code ran" in done.err


MADE_IN_FORWARD = {
    "moved": "torch.arange(2048.0).view(2, 32, 32).to(x.device).permute(1, 2, 0).split([1, 1], 2)[1] * x",
    "made": "torch.arange(1024.0, device=x.device).view(32, 32).t().split([1, 31], 1)[0] * x",
    "written": "y = torch.zeros(32, 32, device=x.device)\ny.t()[1:3] += x[:2]\nreturn y",
    "by_way_of_the_host": "x.new_ones(32, device='cpu').to(x.device) + x",
    "attribute_on_the_host": "torch.stack([self.sizes * 2, torch.ones(32)]).sum(0).to(x.device) * x",
}


def test_tensors_that_a_forward_pass_makes_are_exported_truly(project):
    for name, body in MADE_IN_FORWARD.items():
        project.add(name, net(body, init="self.sizes = torch.arange(32.0)"), front_end=front_end_for(name))
    results = project.build(flags=("--target", "cpu"), code=0)["models"]
    assert {name: one["evidence"] for name, one in results.items()} == dict.fromkeys(
        MADE_IN_FORWARD, "export_matched"
    )


def test_a_result_in_an_object_of_the_users_own_is_compared_and_differentiated(project):
    top = "from types import SimpleNamespace"
    for name, front_end in (("wrapped", "torch-xla"), ("compiled", "dynamo")):
        project.add(name, net("SimpleNamespace(y=x.tanh())", top), backward=True, front_end=front_end)
    project.add("random", net("torch.rand_like(x)"), root_only=True)
    results = project.build(flags=("--target", "cpu"), code=2)["models"]
    assert results["wrapped"]["evidence"] == results["compiled"]["evidence"] == "export_matched"
    graphs = project.analysis(name="wrapped")["units"][0]["graphs"]
    assert [graph.get("backward", False) for graph in graphs] == [False, True]
    assert "nothing to compare" in results["random"]["error"]


def test_the_narrower_types_that_torch_xla_can_be_told_to_use(project):
    project.env |= {"XLA_USE_BF16": "1", "XLA_USE_32BIT_LONG": "1"}
    project.write("model.py", net("x + self.steps", init="self.register_buffer('steps', torch.arange(32))"))
    assert project.build("model.py", flags=("--target", "cpu"), code=0)["evidence"] == "export_matched"
    (test,) = project.analysis("Net")["tests"].values()
    assert {tensor["dtype"] for tensor in test["program"]["inputs"]} == {"bf16", "i32"}


def test_an_op_that_fails_only_alone_fails_nothing(project):
    unused = """
        func.func @main(%x: tensor<32x32xf32>) -> tensor<32x32xf32> {
          %unused = stablehlo.cholesky %x : tensor<32x32xf32>
          %0 = stablehlo.negate %x : tensor<32x32xf32>
          return %0 : tensor<32x32xf32>
        }
    """
    project.write("graph.mlir", unused)
    result = project.build("--ir", "graph.mlir", code=0)
    found = [(one["kind"], one["op"], one["fails"]) for one in result["findings"]]
    assert (found, result["evidence"]) == ([("isolated_only", "stablehlo.cholesky", False)], "compiled")
    assert "fused or folded" in result["findings"][0]["advice"]["text"]
