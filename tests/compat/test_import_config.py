"""`ttchop import-config` gives a ttchop.toml that ttchop reads back, and accounts for every entry."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.test_docs import ROOT, blocks
from ttchop.compat.xla_config import Fields, read_entries
from ttchop.compat.xla_suite import as_toml, import_entries
from ttchop.config.toml import load_config
from ttchop.errors import InputError
from ttchop.records.options import KnownFailure, Options

NET = "net/pytorch-Small-single_device-inference"
PREFILL = "net/pytorch-1B-llm_prefill-seq_128-batch_4-fsdp-dp-tensor_parallel-mesh_2x4-inference"
NO_MACHINE = "supported_archs names no machine with the chips that it needs"


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home") / "zoo"
    for name in ("net/pytorch", "net/jax", "talk/causal_lm/pytorch", "../beside/pytorch"):
        (folder / name).mkdir(parents=True)
        (folder / name / "loader.py").write_text("raise SystemExit('a loader was run')")
    return folder


def imported(zoo, config, arch="blackhole", machine=None):
    """Returns the suite of a test_config, which is a file's text or its entries."""
    text = config if isinstance(config, str) else yaml.safe_dump({"test_config": config}, sort_keys=False)
    (zoo.parent / "config.yaml").write_text(text, encoding="utf-8")
    return import_entries(read_entries([zoo.parent / "config.yaml"], arch, machine), zoo, arch)


def models(zoo, config, *chosen):
    """Returns the models as ttchop reads them back."""
    (zoo.parent / "ttchop.toml").write_text(as_toml(imported(zoo, config, *chosen)), encoding="utf-8")
    return load_config(zoo.parent / "ttchop.toml").models


@pytest.mark.parametrize(
    ("name", "fields", "options"),
    [
        ("net/pytorch-single_device-inference", None, {}),
        ("net/pytorch-org/a-b 1.5-single_device-inference", {}, {"variant": "org/a-b 1.5"}),
        ("net/pytorch-50-single_device-training", {}, {"variant": "50", "backward": True}),
        (NET, {"batch_size": 8}, {"variant": "Small", "args": {"batch_size": "8"}}),
        (NET, {"inject_custom_moe": True}, {"variant": "Small", "args": {"experts": "tt_moe"}}),
        (NET, {"required_pcc": 0.97}, {"variant": "Small", "pcc": 0.97}),
        (NET, {"required_pcc": 0.97, "assert_pcc": False}, {"variant": "Small", "pcc": -1}),
        (
            "net/pytorch-single_device-inference",
            {"optimization_level": 0, "enable_weight_bfp8_conversion": True},
            {"compile_options": {"optimization_level": "0", "experimental_weight_dtype": "bfp_bf8"}},
        ),
        (
            "talk/causal_lm/pytorch-1B-llm_prefill-seq_128-batch_4-single_device-mesh_default-inference",
            {},
            {"variant": "1B", "phase": "prefill", "args": {"batch_size": "4", "seq_len": "128"}},
        ),
        (
            "talk/causal_lm/pytorch-llm_decode-seq_1-batch_1-single_device-mesh_default-inference",
            {},
            {"phase": "decode"},
        ),
    ],
)
def test_an_entry_becomes_a_model_with_its_options(zoo, name, fields, options):
    [model] = models(zoo, {name: fields})
    assert model.files[0] == f"{zoo}/{name.partition('-')[0]}/loader.py"
    assert (model.options, model.known) == (Options(arch="blackhole", **options), ())


def test_a_parallel_entry_gets_a_machine_that_supports_it_with_that_machines_overrides(zoo):
    config = {
        "net/pytorch-Small-data_parallel-inference": {"supported_archs": ["n300"]},
        "net/pytorch-Small-tensor_parallel-training": {
            "supported_archs": ["galaxy-wh-6u", "n300-llmbox", "lb-blackhole"],
            "arch_overrides": {"n300-llmbox": {"required_pcc": 0.8}, "lb-blackhole": {"required_pcc": 0.9}},
        },
    }

    def chosen(*given):
        found = {one.name: one.options for one in models(zoo, config, *given)}
        return {name: (one.arch, one.machine, one.parallel, one.pcc) for name, one in found.items()}

    data = {"net-Small-dp-inference": ("wormhole", "n300", "data", 0.99)}
    tensor = "net-Small-tp-training"
    assert chosen("blackhole") == data | {tensor: ("blackhole", "lb-blackhole", "tensor", 0.9)}
    assert chosen("wormhole") == data | {tensor: ("wormhole", "galaxy-wh-6u", "tensor", 0.99)}
    assert chosen("wormhole", "n300-llmbox") == {tensor: ("wormhole", "n300-llmbox", "tensor", 0.8)}


def test_a_prefill_keeps_its_mesh_and_strategy_and_gets_the_batch_of_all_rows(zoo):
    [model] = models(zoo, {PREFILL: {"supported_archs": ["galaxy-bh", "n300-llmbox"]}})
    options = model.options
    assert (options.variant, options.machine, options.mesh) == ("1B", "n300-llmbox", "2x4")
    assert options.args == {"batch_size": "8", "seq_len": "128", "strategy": "fsdp", "batch_axis": "data"}


def test_the_overrides_of_the_chosen_chip_replace_single_fields(zoo):
    failing = {"status": "known_failure_xfail", "reason": "Out of Memory, see https://example.com/7."}
    config = {NET: {"status": "EXPECTED_PASSING", "required_pcc": 0.9, "arch_overrides": {"n150": failing}}}
    [on_blackhole], [on_wormhole] = models(zoo, config), models(zoo, config, "wormhole")
    assert on_blackhole.known == ()
    assert on_wormhole.known == (KnownFailure(ticket="https://example.com/7", kind="out_of_memory"),)
    assert (on_wormhole.options.arch, on_wormhole.options.pcc) == ("wormhole", 0.9)


@pytest.mark.parametrize(
    ("stage", "reason", "kind"),
    [
        (None, "PCC is 0.4", "mismatch"),
        ("INCORRECT_RESULT", "", "mismatch"),
        ("FAILED_RUNTIME", "buffers grow to 9 B which is beyond max L1 size of 8 B", "out_of_memory"),
        ("FAILED_RUNTIME", "Auto slice could not find valid slice configuration", "out_of_memory"),
        (None, "DRAM OOM", "out_of_memory"),
        ("FAILED_RUNTIME", "It hangs", "timeout"),
        ("FAILED_RUNTIME", "It changes", "runtime_error"),
        ("FAILED_TTMLIR_COMPILATION", "Ends with signal 6", "crash"),
        ("FAILED_TTMLIR_COMPILATION", "", "unsupported"),
        (None, "error: failed to legalize operation 'stablehlo.sort'", "unsupported"),
        ("FAILED_FE_COMPILATION", "", "trace_error"),
        ("UNKNOWN", "Nobody knows", None),
    ],
)
def test_the_reason_or_else_the_stage_gives_the_kind(stage, reason, kind):
    assert Fields(bringup_status=stage, reason=reason).failure_kind == kind


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("net/jax-Small-single_device-inference", {}, "JAX"),
        ("net/pytorch-Small-data_parallel-inference", {}, NO_MACHINE),
        (PREFILL, {"supported_archs": ["n300", "p150"]}, NO_MACHINE),
        (NET, {"status": "EXCLUDE_MODEL"}, "excluded by tt-xla"),
        (NET, {"supported_archs": ["n150"]}, "supported_archs lacks p150"),
        (NET, {"supported_archs": "n150"}, "supported_archs lacks p150"),
        ("gone/pytorch-single_device-inference", {}, "no such loader in the zoo"),
        ("../beside/pytorch-single_device-inference", {}, "no such loader in the zoo"),
        ("org/A-Model", {}, "not the name of a loader's test"),
    ],
)
def test_an_entry_that_is_left_out_is_listed_with_the_reason(zoo, name, fields, reason):
    suite = imported(zoo, {name: fields})
    assert suite.models == {}
    assert f"# Left out ({reason}):\n# {name}\n" in as_toml(suite)


def test_a_later_file_replaces_an_entry_and_that_is_said(zoo, tmp_path):
    files = [tmp_path / "a.yaml", tmp_path / "b.yaml"]
    for level, file in enumerate(files):
        file.write_text(f"test_config:\n  {NET}:\n    optimization_level: {level}\n")
    suite = import_entries(read_entries(files, "blackhole"), zoo, "blackhole")
    assert [model.table["compile_options"] for model in suite.models.values()] == [{"optimization_level": 1}]
    assert suite.left_out == {"a later file has it too": [NET]}


@pytest.mark.parametrize("reason", ["no", "1.10", "2026-01-02", "0x10"])
def test_a_reason_that_looks_like_another_type_stays_text(zoo, reason):
    [model] = models(zoo, f"test_config:\n  {NET}:\n    status: NOT_SUPPORTED_SKIP\n    reason: {reason}\n")
    assert model.known == (KnownFailure(ticket=reason),)


def test_entries_can_share_fields_through_an_anchor(zoo):
    text = f"test_config:\n  a: &loose {{required_pcc: 9e-1}}\n  {NET}:\n    <<: *loose\n"
    assert [model.options.pcc for model in models(zoo, text)] == [0.9]


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("", "has no key test_config"),
        ("test_config: [", "not valid YAML"),
        ("test_config: [a]", "must map each test's name"),
        ("test_config: !!python/object/apply:os.getpid []", "not valid YAML"),
        (f"test_config:\n  {NET}:\n  {NET}:\n", f"{NET} occurs twice\n.*line 3"),
        (f"test_config:\n{NET}:\n", "must be indented"),
        ({NET: "passes"}, f"{NET}: Expected `object`"),
        ({NET: {"status": "FINE"}}, f"{NET}: .*FINE.*status"),
        ({NET: {"required_pcc": 99}}, f"{NET}: .*required_pcc"),
        ({NET: {"required_pcc": "nan"}}, f"{NET}: .*required_pcc"),
        ({NET: {"arch_overrides": {"P150": {}}}}, "P150. The nearest is p150"),
    ],
)
def test_a_mistake_is_named(zoo, config, complaint):
    with pytest.raises(InputError, match=f"(?s)config.yaml.*{complaint}"):
        imported(zoo, config)


def test_a_folder_without_loaders_is_no_zoo(tmp_path):
    with pytest.raises(InputError, match="not a checkout of tt-forge-models"):
        import_entries([], tmp_path, "blackhole")


AWKWARD = st.sampled_from(
    [*"\"'\\#\n\r\t\0\x7f\x85\u2028[]{}=./ aA", '"""', "\n[models.x]\n", ".json", "x" * 99]
)
TEXT = st.lists(AWKWARD | st.characters(codec="utf-8"), min_size=1, max_size=6).map("".join)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.dictionaries(TEXT, TEXT, min_size=1, max_size=4), TEXT)
def test_any_text_in_a_name_or_a_reason_stays_text(zoo, reasons, stray):
    reasons |= {variant.swapcase(): reason for variant, reason in reasons.items()}
    config = {
        f"net/pytorch-{variant}-single_device-inference": {
            "status": "KNOWN_FAILURE_XFAIL",
            "reason": f"<{reason}>",
            stray: 1,
        }
        for variant, reason in reasons.items()
    }
    read_back = models(zoo, config | {stray: {}})
    assert {model.options.variant: [one.ticket for one in model.known] for model in read_back} == {
        variant: [f"<{reason}>"] for variant, reason in reasons.items()
    }


def test_the_command_prints_the_file_and_a_summary_without_torch(zoo):
    imported(zoo, {NET: {"filechecks": ["a.mlir"], "markers": ["push"]}, NET.replace("pytorch", "jax"): {}})
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "ttchop",
        "import-config",
        "config.yaml",
        "--zoo=zoo",
    ]
    done = subprocess.run(command, cwd=zoo.parent, capture_output=True, text=True, check=True)
    assert tomllib.loads(done.stdout)["models"] == {
        "net-Small-inference": {"model": "zoo/net/pytorch/loader.py", "variant": "Small"}
    }
    assert "# Not carried over: filechecks\n" in done.stdout
    *imports, first, second, third = done.stderr.splitlines()
    assert (first, second) == ("imported 1 model, 0 with a known failure", "left out 1: JAX")
    assert third == "fields not carried over: filechecks"
    modules = {line.rpartition("|")[2].strip() for line in imports}
    assert "yaml" in modules and not modules & {"torch", "jax"}


def test_the_manuals_example_gives_its_output(tmp_path, monkeypatch):
    page = ROOT / "docs/import-config.md"
    monkeypatch.chdir(tmp_path)
    zoo = Path("tt-forge-models")
    (zoo / "resnet/pytorch").mkdir(parents=True)
    (zoo / "resnet/pytorch/loader.py").touch()
    assert [as_toml(imported(zoo, *blocks(page, "yaml")))] == blocks(page, "toml")
