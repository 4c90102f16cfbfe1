"""Where things are in a built checkout of tt-xla."""

import os
from collections.abc import Mapping
from pathlib import Path

from ttchop.deps.installed import python_path, search_path
from ttchop.errors import InputError

TEST_FILE = "tests/op_by_op/op_by_op_test.py"
_BUILD = "third_party/tt-mlir/src/tt-mlir/build"
_PACKAGES = ("op_by_op_infra", "ttmlir")
_RUNTIME = "_ttmlir_runtime*.so"
_CODE = ("**/*.py", "*/*.py", "**/*.so", "*/*.so")  # ** follows no link to a folder, and a build makes some
# What pytest loads besides the test's own folder.
_AROUND = ("pytest.ini", "conftest.py", "tests/*.py", "tests/infra/**/*.py")


def environment(checkout: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that the checkout's `venv/activate` sets, so that the harness runs without it."""
    programs = [os.path.join(checkout, _BUILD, "bin"), environ.get("PATH", os.defpath)]
    return {
        "PYTHONPATH": os.pathsep.join(_import_path(checkout) + python_path(environ)),
        "PATH": os.pathsep.join(programs),
    }


def code(checkout: str) -> list[Path]:
    """Returns the files of the harness, and of the compiler and runtime that it imports."""
    test = Path(checkout, TEST_FILE)
    if not test.is_file():
        raise InputError(f"--harness needs a checkout of tt-xla, but {test} is missing")
    files = [*test.parent.glob("*.py"), *(path for one in _AROUND for path in Path(checkout).glob(one))]
    folders = _import_path(checkout) + search_path()
    for name in _PACKAGES:
        if package := next(filter(Path.is_dir, (Path(folder, name) for folder in folders)), None):
            files += [path for pattern in _CODE for path in package.glob(pattern) if path.is_file()]
    return list(dict.fromkeys(files)) + next(
        filter(None, (list(Path(folder).glob(_RUNTIME)) for folder in folders)), []
    )


def _import_path(checkout: str) -> list[str]:
    return [checkout, os.path.join(checkout, "tests"), os.path.join(checkout, _BUILD, "python_packages")]
