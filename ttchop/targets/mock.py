"""The mock target."""

import signal
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from msgspec.structs import replace

from ttchop.deps.files import tree_digest
from ttchop.deps.variables import MOCK_DESCRIPTOR, changed_environ
from ttchop.errors import InputError, TargetError
from ttchop.records.depths import DEPTHS
from ttchop.records.machines import MACHINES, Arch, one_chip_machine
from ttchop.records.targets import WITHOUT_CARD, Target
from ttchop.targets import libtt, system_descriptor, ttnn_wheel
from ttchop.targets.descriptors import (
    arch_in,
    built_in_cluster,
    users_cluster,
    users_cluster_digest,
    with_system_desc,
)
from ttchop.targets.pjrt.backend import PjrtBackend, plugin_target
from ttchop_cache import Store

if TYPE_CHECKING:
    from ttchop.records.job import Job
    from ttchop.records.options import Options
    from ttchop.targets.runner import Runner, RunnerSetup

# Boards that have less DRAM than their chip's usual one, by the start of their name.
_MOCK_BOARDS = {"p100": "blackhole_P100.yaml"}
# With libtt 0.1.2 and 0.1.3, the mock faults when it prepares a convolution weight of this size.
_CONV_WEIGHT_LIMIT = 1024**2


class MockBackend(PjrtBackend):
    """Runs programs on the runtime's mock card, which validates and allocates but executes no kernel.

    The `ttnn` wheel, if it is installed, runs those that are too large for the plugin's runtime or beyond it,
    and all that are for several chips.
    With a system descriptor there is no device at all, and programs are only compiled.
    """

    worker = "ttchop.targets.wheel.worker.main"

    def resolve(self, name: str, options: "Options", store: Store, environ: Mapping[str, str]) -> Target:
        target = plugin_target(name, options, store, environ)
        if options.system_desc:
            if DEPTHS[options.depth].runs:
                raise InputError(
                    "--system-desc describes a card that is not here, so it needs --depth compile"
                )
            return with_system_desc(
                replace(target, arch=options.arch or "unknown"), options.system_desc, store
            )
        if descriptor := environ.get(MOCK_DESCRIPTOR):
            if options.machine:
                raise InputError(f"--machine does not go with {MOCK_DESCRIPTOR}: each describes the hardware")
            parts = {"descriptor": users_cluster_digest(environ, store)}
            target = replace(target, arch=arch_in(descriptor, options), parts=target.parts | parts)
        if version := (wheel := ttnn_wheel.wheel_in(ttnn_wheel.home(environ))).version:
            # Its files are many, so only the verdicts that it gives depend on them: see Verdict.wheel.
            target = replace(target, ttnn=str(wheel.folder), parts=target.parts | {"ttnn": version})
        return with_borrowed_files(target, store)

    def runner(self, setup: "RunnerSetup") -> "Runner":
        from ttchop.targets.wheel.runner import TwoRuntimes

        return TwoRuntimes(setup, super().runner(setup)) if setup.target.ttnn else super().runner(setup)

    def variables(self, target: Target) -> dict[str, str]:
        if target.system_desc:
            return {system_descriptor.VARIABLE: target.system_desc}
        return users_cluster(changed_environ(target.variables))

    def late_variables(self, target: Target, environ: Mapping[str, str]) -> dict[str, str]:
        """Names the runtime's own descriptor of the chip, unless the user has named another."""
        if target.system_desc or environ.get(MOCK_DESCRIPTOR):
            return {}
        name = _MOCK_BOARDS.get(target.board or "") or MACHINES[one_chip_machine(target.arch)].cluster
        return {MOCK_DESCRIPTOR: built_in_cluster(target, environ, name)}

    def warms_up(self, target: Target) -> bool:
        return not target.system_desc

    def opening_error(self, target: Target, output: str, cause: str) -> TargetError | None:
        if not target.system_desc:
            return None
        return TargetError(f"{target.label} cannot use the system descriptor {target.system_desc}: {cause}")

    def known_crash(self, job: "Job", exit_code: int, output: str) -> str | None:
        if exit_code == -signal.SIGSEGV and job.program.conv_weight_bytes >= _CONV_WEIGHT_LIMIT:
            return (
                "this plugin's mock card crashes on a convolution whose weight is 1 MiB or more;"
                " a card, or jax-tt-plugin 0.1.0, can run it"
            )
        traced = job.compile_options.get("enable_trace", "").lower() in ("true", "1", "yes", "on")
        if exit_code == -signal.SIGSEGV and traced:
            return "the mock card crashes on a traced program, even on an addition; a card can run it"
        return None


def mock_of(target: Target, options: "Options", store: Store, environ: Mapping[str, str]) -> Target:
    """Returns the mock of the chip that a card or a simulator has, with the same plugin."""
    arch = next((arch for arch in get_args(Arch) if arch == target.arch), None)
    if arch is None:
        raise TargetError(
            f"--depth fit needs the mock of a known chip, and the {target.name}'s is {target.arch}"
        )
    mock = BACKEND.resolve(WITHOUT_CARD, replace(options, arch=arch, system_desc=None), store, environ)
    board = next((name for name in _MOCK_BOARDS if target.parts.get("board", "").startswith(name)), None)
    return replace(with_board(mock, board) if board else mock, stands_for=target.name)


def with_borrowed_files(target: Target, store: Store) -> Target:
    """Returns the target with the digest of the wheel's files that its plugin needs to open the chip."""
    if target.arch != "wormhole" or not libtt.is_libtt(target):
        return target
    if target.ttnn is None:
        raise TargetError(
            f"{target.label} lacks the files of a Wormhole. To install them:\n  {ttnn_wheel.RUNTIME_COMMAND}"
        )
    wheel = ttnn_wheel.Wheel(Path(target.ttnn))
    found = sorted(path for name in libtt.WORMHOLE_FILES for path in (wheel.root / name).rglob("*"))
    paths = {str(path.relative_to(wheel.root)): str(path) for path in found if path.is_file()}
    parts = {libtt.BORROWED_FILES: tree_digest(paths, store)}
    return replace(target, parts=target.parts | parts)


def with_board(mock: Target, board: str) -> Target:
    """Returns the mock of a board that is not its chip's usual one."""
    return replace(mock, board=board, parts=mock.parts | {"mock board": board})


BACKEND = MockBackend()
