"""Checks the system, the installed packages and the cards, without running the toolchain."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Iterator

from ttchop.deps.installed import INSTALL_COMMAND, distribution
from ttchop.deps.variables import VISIBLE_DEVICES
from ttchop.doctor import Check
from ttchop.errors import InputError
from ttchop.frontends.toolchain import worker_environment
from ttchop.targets import cards
from ttchop.targets.fingerprint import COMMUNITY, OFFICIAL

_PIP = f"{shlex.quote(sys.executable)} -m pip"
_LIBTT_GLIBC = (2, 34)
_EXTRAS = {"remote": "obstore", "ray": "ray", "pytest": "pytest-json-report"}


def installation() -> Iterator[Check]:
    """Yields every check of this file."""
    yield _system()
    yield _libpython()
    # Tenstorrent's torch-xla is a fork with a version of its own.
    yield _package_pair("torch", "torch-xla", same_release=not _version(OFFICIAL))
    yield _package_pair("jax", "jaxlib", same_release=True)
    yield from _two_plugins()
    yield from _cards()
    yield _extras()


def reinstall() -> str:
    """Returns the remedy for a broken toolchain, which depends on whose plugin is installed."""
    if _version(OFFICIAL):  # our extra would replace its torch and jax
        return f"install {OFFICIAL} again, with its dependencies, as tt-xla's guide says"
    return INSTALL_COMMAND


def _version(name: str) -> str | None:
    found = distribution(name)
    return found.version if found else None


def _system() -> Check:
    library, release = platform.libc_ver()
    detail = f"{platform.system()} {platform.machine()}, {f'{library} {release}' if library else 'no glibc'}"
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return Check("system", "problem", detail, "use Linux on x86-64: the toolchain is built for no other")
    old = library != "glibc" or tuple(map(int, release.split(".")[:2])) < _LIBTT_GLIBC
    if old and not _version(OFFICIAL):
        remedy = "use a newer system or a container, such as Ubuntu 22.04 or Debian 12"
        return Check("system", "problem", f"{detail}, but {COMMUNITY} needs glibc 2.34", remedy)
    return Check("system", "ok", detail)


def _libpython() -> Check:
    """Checks that a worker could load Python's shared library, which torch-xla links against."""
    release = sysconfig.get_python_version()
    library = f"libpython{release}.so.1.0"
    detail = f"{platform.python_version()} at {sys.executable}"
    probe = [sys.executable, "-S", "-c", f"import ctypes; ctypes.CDLL({library!r})"]
    if subprocess.run(probe, env=worker_environment(), capture_output=True).returncode == 0:
        return Check("python", "ok", detail)
    remedy = (
        f"on Debian or Ubuntu, `sudo apt-get install libpython{release}`; else make the environment with a"
        f" Python built with --enable-shared, as `uv venv --managed-python --python {release}` does"
    )
    return Check("python", "problem", f"{detail} has no {library}, which torch-xla needs", remedy)


def _package_pair(first: str, second: str, same_release: bool) -> Check:
    """Checks that two packages are installed and, with `same_release`, agree up to the minor version."""
    first_version, second_version = _version(first), _version(second)
    detail = f"{first} {first_version or 'is not installed'}, {second} {second_version or 'is not installed'}"
    if not first_version or not second_version:
        return Check(first, "problem", detail, reinstall())
    if same_release and first_version.split(".")[:2] != second_version.split(".")[:2]:
        return Check(first, "problem", f"{detail}: they must be of one release", reinstall())
    return Check(first, "ok", detail)


def _two_plugins() -> Iterator[Check]:
    """Yields a note if both Tenstorrent's plugin and the community's are installed."""
    if _version(OFFICIAL) and _version(COMMUNITY):
        detail = f"{OFFICIAL} and {COMMUNITY} both register the JAX platform tt; ttchop uses the first"
        yield Check("plugins", "note", detail, f"{_PIP} uninstall {COMMUNITY}")


def _cards() -> Iterator[Check]:
    """Yields a check for each visible card, or one that says why there is none."""
    try:
        found = cards.visible_cards(os.environ)
    except InputError as error:
        yield Check("cards", "problem", str(error), f"unset {VISIBLE_DEVICES}")
        return
    for card in found:
        facts = f"{card.arch} {card.board}, firmware {card.firmware}, driver {cards.driver_version()}"
        yield Check("cards", "ok", f"{card}: {facts}")
    if not found and cards.all_cards():
        yield Check("cards", "note", f"none, as {VISIBLE_DEVICES} is empty", f"unset {VISIBLE_DEVICES}")
    elif not found and cards.on_the_bus():
        remedy = (
            "load the driver with `sudo modprobe tenstorrent`; give a container --device /dev/tenstorrent"
        )
        yield Check(
            "cards", "note", "there is a card on the PCI bus, but none to use in /dev/tenstorrent", remedy
        )
    elif not found:
        yield Check(
            "cards", "note", "none. The mock card compiles and runs programs, but computes no numbers"
        )


def _extras() -> Check:
    absent = [extra for extra, package in _EXTRAS.items() if not _version(package)]
    if not absent:
        return Check("extras", "ok", ", ".join(_EXTRAS))
    remedy = f"{_PIP} install 'ttchop[{','.join(absent)}]'"
    return Check("extras", "note", f"optional, and not installed: {', '.join(absent)}", remedy)
