"""Sets the runtime or the simulator up, all or nothing.

New parts are made in a staging folder and tried there. Only when they have added two tensors are they renamed
into place, so an error, Ctrl-C or a kill leaves what was installed before.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ttchop.doctor import Check
from ttchop.doctor.trials import try_target, try_wheel
from ttchop.errors import InputError, ToolError
from ttchop.records.options import Options
from ttchop.records.targets import WITHOUT_CARD, Machine, Target
from ttchop.setup.runtime import install_runtime
from ttchop.setup.simulator import check_digest, chip_of, download
from ttchop.targets import ttnn_wheel
from ttchop.targets.descriptors import existing_file
from ttchop.targets.environment import has_space
from ttchop.targets.resolve import resolve
from ttchop.targets.ttnn_wheel import CHIP_FILE, TTNN_VERSION, simulator_in, wheel_in
from ttchop_cache import Store

_DEFAULT_ARCH = "blackhole"


def set_up_runtime(store: Store, say: Callable[[str], None]) -> None:
    """Installs the `ttnn` wheel if it is missing, and tries it on its mock card."""
    with _staging(say) as staging:
        _stage_runtime(staging, say)
        say("Adding two tensors on its mock card, which builds its firmware")
        _check(try_wheel(_target(Options(target=WITHOUT_CARD), staging, store), store), "runtime")
        _put_in_place(wheel_in(staging).folder)


def set_up_simulator(options: Options, store: Store, say: Callable[[str], None], sha256: str | None) -> str:
    """Installs the runtime and a simulator as far as they are missing, and tries them. Returns the chip."""
    given = options.simulator and existing_file(options.simulator, "simulator")
    if sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        raise InputError(f"--sha256 takes 64 hexadecimal digits, not {sha256!r}")
    with _staging(say) as staging:
        arch = _stage_simulator(given, options.arch, sha256, staging, say)
        _stage_runtime(staging, say)
        library = simulator_in(staging, arch)
        shutil.copyfile(wheel_in(staging).chip_file(arch), library.with_name(CHIP_FILE))

        say(f"Adding two tensors on the {arch} simulator, which builds its firmware")
        [check] = try_target(_target(Options(simulator=str(library)), staging, store), Machine(), store)
        _check(check, "simulator")
        _put_in_place(wheel_in(staging).folder)
        _put_in_place(library.parent)
    return arch


@contextmanager
def _staging(say: Callable[[str], None]) -> Iterator[Path]:
    """Yields an empty folder in the home, for one set-up at a time. What a killed one left is cleared."""
    home = ttnn_wheel.home()
    if has_space(home):
        raise InputError(f"ttnn cannot build kernels in {home}, as that path has a space. Set TTCHOP_HOME.")
    try:
        with ExitStack() as stack:
            home.mkdir(parents=True, exist_ok=True)
            lock, staging = os.open(home, os.O_RDONLY), home / ".staging"
            stack.callback(os.close, lock)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say("Waiting for another ttchop setup")
                fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            yield staging
    except OSError as error:
        raise ToolError(f"could not install in {home}: {error}") from None


def _stage_runtime(staging: Path, say: Callable[[str], None]) -> None:
    """Puts the wheel into `staging`, or a link to it if it is installed."""
    installed, staged = wheel_in(staging.parent), wheel_in(staging)
    if installed.version == TTNN_VERSION:
        say(f"ttnn {TTNN_VERSION} is installed already")
        staged.folder.symlink_to(installed.folder)
    else:
        (scratch := staging / "scratch").mkdir()
        install_runtime(staged, scratch, say)


def _stage_simulator(
    given: str | None,
    arch: str | None,
    sha256: str | None,
    staging: Path,
    say: Callable[[str], None],
) -> str:
    """Puts the given, the installed or the released simulator into `staging`. Returns its chip."""
    file, installed = staging / "libttsim.so", simulator_in(staging.parent, arch or _DEFAULT_ARCH)
    source = given or (str(installed) if installed.is_file() else None)
    if source:
        say(f"Using the simulator {source}")
        shutil.copyfile(source, file)
    else:
        download(arch or _DEFAULT_ARCH, file, say)
    name = source or "the download"
    check_digest(file, name, sha256, say)  # before anything loads it
    found = chip_of(file, name)
    if arch not in (None, found):
        raise InputError(f"--arch is {arch}, but {name} simulates a {found} chip")
    library = simulator_in(staging, found)
    library.parent.mkdir()
    file.rename(library)
    return found


def _target(options: Options, staging: Path, store: Store) -> Target:
    return resolve(options, store, {**os.environ, "TTCHOP_HOME": str(staging)})


def _check(trial: Check, part: str) -> None:
    if trial.state == "problem":
        raise ToolError(f"nothing was installed, as the {part} does not work: {trial.detail}")


def _put_in_place(new: Path) -> None:
    """Moves a folder from the staging folder to the home, unless it is a link to the one that is there."""
    if new.is_symlink():
        return
    if os.path.lexists(place := new.parent.with_name(new.name)):
        place.rename(new.with_name(f"old-{new.name}"))
    new.rename(place)
