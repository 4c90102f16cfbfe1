"""Becomes tests/op_by_op/conftest.py in a stand-in checkout of tt-xla."""


def pytest_addoption(parser):
    parser.addoption("--folder")
    parser.addoption("--ir-file-prefix")
    parser.addoption("--compile-only", action="store_true")
