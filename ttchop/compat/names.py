"""The original's functions, with its signatures. Each imports what it needs when it is called."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ttchop.compat.tree import ModuleNode, nodes
from ttchop.errors import ToolError
from ttchop.records.module_paths import ROOT


def extract_unique_modules(
    load_fn: Callable[[], Any],
    get_sample_input: Callable[[], Any],
    output_path: str | Path = "unique_modules.json",
    model_path: str | None = None,
    inputs_path: str | None = None,
    use_device: bool = True,
) -> dict[str, Any]:
    """Runs the model once, in this process and on the CPU, and lists its unique modules.

    With `use_device` and both paths, the metadata names the device that a build would test on.
    """
    from ttchop.compat.extract import list_modules

    listed = list_modules(load_fn, get_sample_input, bool(use_device and model_path and inputs_path))
    Path(output_path).parent.mkdir(parents=True, exist_ok=True)
    Path(output_path).write_text(json.dumps(listed, indent=2))
    return listed


def run_hierarchical_op_by_op(
    root: ModuleNode,
    module_irs_base: Path,
    project_root: Path,
    modules_json_path: Path,
    model_path: str,
    inputs_path: str,
    output_dir: Path,
    root_only: bool = False,
) -> None:
    """Builds the model from `root` down into `output_dir`, and gives each node its result.

    `project_root` and `modules_json_path` are not needed.
    """
    from ttchop import api
    from ttchop.outdir import layout
    from ttchop.report import terminal
    from ttchop.runs.codec import decode_run
    from ttchop.runs.original import original_module_path

    folder, irs = Path(output_dir), Path(module_irs_base)
    start = None if original_module_path(root.module_path) == ROOT else root.module_path
    api.build(model_path, inputs=inputs_path, dir=folder, root_only=root_only, module=start)
    print(terminal.render(decode_run((folder / layout.RUN_FILE).read_bytes(), str(folder)), folder, False))
    written = folder / "module_irs"
    if written.is_dir() and irs.resolve() != written.resolve():
        shutil.copytree(written, irs, dirs_exist_ok=True)
    by_path: dict[str, list[dict[str, Any]]] = {}
    for entry in json.loads((folder / layout.MODULES_FILE).read_bytes())["modules"]:
        for path in entry["occurrences"]:
            by_path.setdefault(path, []).append(entry)
    for node in nodes(root):
        # The tree may be one that the original made, with other ids and groups. Then a failure wins.
        found = by_path.get(original_module_path(node.module_path), [])
        entry = max(found, key=lambda one: (one["id"] == node.module_id, len(one["failed_ops"])), default={})
        node.status, node.failed_ops = entry.get("status", "skipped"), entry.get("failed_ops", [])
        report = entry.get("op_by_op_report_path")
        node.op_by_op_report_path = report and str(irs / os.path.relpath(report, "module_irs"))


def generate_summary(modules_json_path: Path) -> Path:
    """Writes summary.md beside the file."""
    from ttchop.compat.reports import write_report
    from ttchop.outdir.layout import SUMMARY_FILE

    return write_report(Path(modules_json_path), SUMMARY_FILE, None)


def generate_visualization(modules_json_path: Path, output_path: Path | None = None) -> Path:
    """Writes the HTML report, by default as analysis_report.html beside the file."""
    from ttchop.compat.reports import write_report
    from ttchop.outdir.layout import PAGE_FILE

    return write_report(Path(modules_json_path), PAGE_FILE, Path(output_path) if output_path else None)


def load_function_from_path(path: str) -> Callable[..., Any]:
    """Returns the function that "file.py::name" names.

    The file is run anew, with its folder on `sys.path`.
    """
    given, separator, name = path.rpartition("::")
    if not (given and separator and name):
        raise ValueError(f"{path!r} names no function: write file.py::function")
    file = Path(given).expanduser().resolve()
    if not file.exists():
        raise FileNotFoundError(f"there is no file {file}")
    if file.suffix != ".py" or not file.is_file():
        raise ImportError(f"{file} is not a Python file")
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    module = ModuleType(f"ttchop_loaded_{file.stem.replace('.', '_')}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # dataclasses look for it there
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    if not hasattr(module, name):
        raise AttributeError(f"{file} has no function {name}")
    function: Callable[..., Any] = getattr(module, name)
    if not callable(function):
        raise TypeError(f"{name} in {file} is a {type(function).__name__}, not a function")
    return function


def get_module_by_path(model: Any, path: str) -> Any:
    """Returns the submodule at a path like `layers.0.conv` or `layers[0].conv`, or None."""
    from ttchop.runs.original import original_module_path

    names = [] if original_module_path(path) == ROOT else re.findall(r"[^.\[\]]+", path)
    for name in names:
        try:
            model = getattr(model, name) if hasattr(model, name) else model[int(name)]
        except (LookupError, TypeError, ValueError):
            return None
    return model if hasattr(model, "named_modules") else None


def setup_tt_device() -> Any:
    """Chooses Tenstorrent's plugin in torch-xla, and returns its device. This opens the card."""
    from importlib.metadata import entry_points

    if not entry_points(group="torch_xla.plugins", name="tt"):
        raise ToolError("torch-xla has no device TT here: install Tenstorrent's pjrt-plugin-tt")
    import torch_xla
    import torch_xla.runtime

    torch_xla.runtime.set_device_type("TT")
    return torch_xla.device()
