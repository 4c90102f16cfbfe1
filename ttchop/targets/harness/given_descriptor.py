"""A pytest plugin that makes the harness compile for the system descriptor in SYSTEM_DESC_PATH.

Left to itself, the harness reads a descriptor from a card and overwrites that variable.
"""

import os
from importlib import import_module

VARIABLE = "SYSTEM_DESC_PATH"
_REMEMBERED = "_SYSTEM_DESC_PATH"  # the harness reads none while this names a file


def pytest_runtest_setup() -> None:
    workflow = import_module("op_by_op_infra.workflow")
    if not hasattr(workflow, _REMEMBERED):  # a verdict would be stored under a descriptor that was not used
        raise RuntimeError("ttchop cannot give this checkout's harness a descriptor: leave out --system-desc")
    setattr(workflow, _REMEMBERED, os.environ[VARIABLE])
