"""Sets the simulator up, all or nothing.

New parts are made in a staging folder and tried there. Only when they have added two tensors are they renamed
into place, so an error, Ctrl-C or a kill leaves what was installed before.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ttchop.doctor.trials import try_target
from ttchop.errors import InputError, ToolError
from ttchop.records.options import Options
from ttchop.records.targets import Machine
from ttchop.setup.runtime import TTNN_VERSION, install_runtime
from ttchop.setup.simulator import check_digest, chip_of, download
from ttchop.targets import ttnn_wheel
from ttchop.targets.descriptors import existing_file
from ttchop.targets.environment import has_space
from ttchop.targets.resolve import resolve
from ttchop.targets.ttnn_wheel import CHIP_FILE, simulator_in, wheel_in
from ttchop_cache import Store

_DEFAULT_ARCH = "blackhole"


def set_up(options: Options, store: Store, say: Callable[[str], None], sha256: str | None = None) -> str:
    """Installs the runtime and a simulator as far as they are missing, and tries them. Returns the chip."""
    home = ttnn_wheel.home()
    given = options.simulator and existing_file(options.simulator, "simulator")
    if sha256 is not None and not re.fullmatch("[0-9a-fA-F]{64}", sha256):
        raise InputError(f"--sha256 takes 64 hexadecimal digits, not {sha256!r}")
    if has_space(home):
        raise InputError(f"ttnn cannot build kernels in {home}, as that path has a space. Set TTCHOP_HOME.")
    try:
        with _staging(home, say) as staging:
            arch = _stage_simulator(given, options.arch, sha256, home, staging, say)
            installed, staged = wheel_in(home), wheel_in(staging)
            if installed.version == TTNN_VERSION:
                say(f"ttnn {TTNN_VERSION} is installed already")
                staged.folder.symlink_to(installed.folder)
            else:
                (scratch := staging / "scratch").mkdir()
                install_runtime(staged, scratch, say)
            library = simulator_in(staging, arch)
            shutil.copyfile(staged.chip_file(arch), library.with_name(CHIP_FILE))

            say(f"Adding two tensors on the {arch} simulator, which builds its firmware")
            _try_addition(Options(simulator=str(library)), staging, store)
            for folder in (staged.folder, library.parent):
                if not folder.is_symlink():
                    _put_in_place(folder, home / folder.name)
    except OSError as error:
        raise ToolError(f"could not install in {home}: {error}") from None
    return arch


@contextmanager
def _staging(home: Path, say: Callable[[str], None]) -> Iterator[Path]:
    """Yields an empty folder, which one set-up at a time has. That of a set-up that was killed is cleared."""
    home.mkdir(parents=True, exist_ok=True)
    lock, staging = os.open(home, os.O_RDONLY), home / ".staging"
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another ttchop setup")
            fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    finally:
        os.close(lock)


def _stage_simulator(
    given: str | None,
    arch: str | None,
    sha256: str | None,
    home: Path,
    staging: Path,
    say: Callable[[str], None],
) -> str:
    """Puts the given, the installed or the released simulator into `staging`. Returns its chip."""
    file, installed = staging / "libttsim.so", simulator_in(home, arch or _DEFAULT_ARCH)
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


def _try_addition(options: Options, staging: Path, store: Store) -> None:
    target = resolve(options, store, {**os.environ, "TTCHOP_HOME": str(staging)})
    [check] = try_target(target, Machine(), store)
    if check.state == "problem":
        raise ToolError(f"nothing was installed, as the simulator does not work: {check.detail}")


def _put_in_place(new: Path, place: Path) -> None:
    if os.path.lexists(place):
        place.rename(new.with_name(f"old-{new.name}"))
    new.rename(place)
