"""The pytest plugin's entry point. Every pytest run loads it, so it does nothing until `--ttchop` asks."""

from __future__ import annotations  # older releases of pytest lack some of these types

from collections.abc import Iterator

import pytest

# Each flag's metavar, which a switch lacks, and its help.
# tt-xla's conftest.py defines the first seven too, and pytest refuses a flag that is defined twice.
_FLAGS = {
    "--folder": ("DIR", "the folder of IR files (default: ./collected_irs)"),
    "--ir-file-prefix": ("PREFIX", "only files like MODEL/PREFIX*.mlir, as in irs/shlo_compiler"),
    "--compile-only": (None, "compile each op, and run none"),
    "--whitelist": ("OPS", "test only these ops, as in stablehlo.add,stablehlo.dot_general"),
    "--blacklist": ("OPS", "leave these ops out, unless there is a whitelist"),
    "--failed-ops-folder": ("DIR", "write each failed op's program here"),
    "--debug-print": (None, "print each op's program, and all that the toolchain said"),
    "--model-path": ("FILE.py[::FUNCTION]", "test this model, and not a folder"),
    "--inputs-path": ("FILE.py[::FUNCTION]", "its inputs (default: get_inputs beside the model)"),
    "--target": ("NAME", "{targets} (default: {default_target})"),
    "--depth": ("DEPTH", "{depths} (default: {default_depth})"),
    "--require": ("EVIDENCE", "the evidence that an op needs (default: all that the depth and target give)"),
    "--machine": ("NAME", "shard the model over this machine's chips, and test its graphs whole"),
    "--mesh": ("RxC", "the rows and columns of the machine's chips"),
    "--parallel": ("KIND", "tensor or data: what is split over the chips"),
    "--system-desc": ("FILE", "compile for this system descriptor"),
    "--harness": ("CHECKOUT", "test through this checkout of tt-xla"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ttchop").addoption(
        "--ttchop",
        action="store_true",
        help="run one test per unique op of a model or an IR folder, and no others; --ttchop --help has more",
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Iterator[None]:
    """Under --ttchop, adds each of our flags that the conftest files have not defined."""
    yield
    if not getattr(early_config.known_args_namespace, "ttchop", False):
        return
    from ttchop.records.depths import DEPTHS
    from ttchop.records.options import Options
    from ttchop.records.targets import TARGETS

    # A target that runs no Tenstorrent code compares with PyTorch, which has no result for a lone op.
    *others, last = ["auto", *(name for name, info in TARGETS.items() if info.tenstorrent_code)]
    blanks = {"targets": f"{', '.join(others)} or {last}", "default_target": Options().target}
    blanks |= {"depths": ", ".join(DEPTHS), "default_depth": Options().depth}
    defined = vars(parser.parse_known_args(args))
    for flag, (metavar, text) in _FLAGS.items():
        if flag[2:].replace("-", "_") not in defined:
            kind = {"metavar": metavar} if metavar else {"action": "store_true"}
            parser.getgroup("ttchop").addoption(flag, help=text.format(**blanks), **kind)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("ttchop"):
        from ttchop.compat.pytest_run import OpRun

        config.pluginmanager.register(OpRun(config), "ttchop-run")
