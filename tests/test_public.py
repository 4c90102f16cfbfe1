"""The names and flags that the manual shows, which later releases keep. They may add to them."""

import importlib
import inspect
import re
import subprocess
import sys

import pytest
import typer

from ttchop.cli.app import make_app

# Each module's `__all__`, with the parameters of each name in order. A constant or an exception has None.
NAMES = {
    "ttchop": {
        "ModuleNode": (
            "module_id class_name module_path parent_path children? status? failed_ops? op_by_op_report_path?"
        ),
        "build_module_tree": "modules_data",
        "extract_unique_modules": (
            "load_fn get_sample_input output_path? model_path? inputs_path? use_device?"
        ),
        "generate_summary": "modules_json_path",
        "generate_visualization": "modules_json_path output_path?",
        "get_module_by_path": "model path",
        "load_function_from_path": "path",
        "run_hierarchical_op_by_op": (
            "root module_irs_base project_root modules_json_path model_path inputs_path output_dir root_only?"
        ),
        "setup_tt_device": "",
        "update_modules_with_status": "modules_data root",
    },
    "ttchop.api": {
        "Diff": "*causes *regressed *fixed *changed *added *removed *undecided?",
        "Finding": "*id *kind *fails *op *torch_op *modules *source *message *repro *advice? *behind?",
        "InputError": None,
        "Run": "*id *passed *undecided? *evidence *complete *modules *findings *work *folder",
        "ToolError": None,
        "TtchopError": None,
        "Work": "*captured *modules_exported *modules_reused *ops_tested *ops_reused"
        " *calls_traced? *calls_linked?",
        "build": "model? *inputs? *ir? *dir? *target? *depth? *tags? *cache_dir? **options",
        "diff": "old new *cache_dir?",
        "load_run": "run? *cache_dir?",
    },
}

BUILD_FLAGS = (
    "--model-path --inputs-path --ir --dir --root-only --all-modules --module --dtype --backward "
    "--allow-fallback --front-end --target --depth --arch --plugin --simulator --system-desc "
    "--harness --option --pcc --max-error --host-budget --timeout --export-timeout --shrink-budget "
    "--depends --budget --jobs -j --devices --reset-command --ray --cache-dir --remote-cache "
    "--remote-read-only --no-cache --retry-failed --recheck --tag --baseline --bisect --junit --dump "
    "--explain --profile --json --sim-budget --require"
)
FLAGS = {
    "ttchop": "--version --install-completion --show-completion",
    "ttchop build": BUILD_FLAGS,
    "ttchop watch": BUILD_FLAGS,
    "ttchop diff": "--format --json --all --ir --level --model --cache-dir --remote-cache",
    "ttchop runs": "--tag --model --limit -n --json --cache-dir --remote-cache",
    "ttchop ops": "--op --dtype --outcome --model --format --json --cache-dir --remote-cache",
    "ttchop report": "--dir --cache-dir --remote-cache",
    "ttchop ir": "--level --run --format --model --cache-dir --remote-cache",
    "ttchop replay": "--dump --target --depth --arch --plugin --simulator --option --json --cache-dir",
    "ttchop doctor": (
        "--self-test --target --front-end --arch --plugin --simulator --harness --devices --json --cache-dir"
    ),
    "ttchop setup": "",
    "ttchop setup runtime": "--cache-dir",
    "ttchop setup sim": "--simulator --arch --cache-dir",
    "ttchop cache": "",
    "ttchop cache stats": "--cache-dir --json",
    "ttchop cache verify": "--cache-dir --json",
    "ttchop cache gc": "--max-size --forget-runs --cache-dir --json",
    "ttchop cache push": "--cache-dir --remote-cache --json",
    "ttchop cache fetch": "--cache-dir --remote-cache --json",
}
PYTEST_FLAGS = (
    "--ttchop --folder --ir-file-prefix --compile-only --whitelist --blacklist --failed-ops-folder "
    "--debug-print --model-path --inputs-path --target --system-desc --harness"
)


def parameters(function):
    """Returns the names of the parameters, with * before a keyword-only one and ? after an optional one."""
    words = []
    for one in inspect.signature(function).parameters.values():
        prefix = {one.KEYWORD_ONLY: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        words.append(prefix + one.name + ("" if one.default is one.empty else "?"))
    return words


@pytest.mark.parametrize(("module", "name"), [(module, name) for module in NAMES for name in NAMES[module]])
def test_a_released_name_keeps_its_module_and_its_parameters(module, name):
    imported = importlib.import_module(module)
    assert name in imported.__all__
    value = getattr(imported, name)
    if NAMES[module][name] is not None:
        assert parameters(value) == NAMES[module][name].split()


@pytest.mark.parametrize("words", FLAGS)
def test_a_released_command_keeps_its_flags(words):
    command = typer.main.get_command(make_app())
    for name in words.split()[1:]:
        command = command.commands[name]
    assert set(FLAGS[words].split()) <= {flag for parameter in command.params for flag in parameter.opts}


def test_the_pytest_plugin_keeps_its_flags(tmp_path):
    command = [sys.executable, "-m", "pytest", "--ttchop", "--help"]
    shown = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert set(PYTEST_FLAGS.split()) <= set(re.findall(r"--[a-z-]+", shown))
    targets = re.search(r"--target=NAME (.*?) \(default: auto\)", " ".join(shown.split()))[1]
    assert {"auto", "device", "mock", "sim"} <= set(re.split(", | or ", targets)) and "cpu" not in targets
