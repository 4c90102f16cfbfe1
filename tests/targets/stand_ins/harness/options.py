"""Becomes tests/op_by_op/conftest.py in a stand-in checkout of tt-xla."""

import os
from pathlib import Path

if os.environ.get("TT_XLA_CI"):  # tt-xla's tests then delete the user's downloads
    Path(os.environ["STAND_IN_MACHINE"], "downloads").unlink()


def pytest_addoption(parser):
    parser.addoption("--folder")
    parser.addoption("--ir-file-prefix")
    parser.addoption("--compile-only", action="store_true")
