"""Checks whether another machine would give a program the same verdict as this one."""

import os
from collections.abc import Iterable, Mapping
from typing import get_args

from ttchop.own_code import code_digest
from ttchop.records.machines import Arch
from ttchop.records.options import Options
from ttchop.records.targets import Target
from ttchop.targets.mock import with_board
from ttchop.targets.resolve import resolve
from ttchop_cache import Store


def own_code() -> str:
    """Returns the digest of the code that runs on a node. It must equal that of the command's machine."""
    return code_digest(["ttchop.pools", "ttchop.targets"])


def fingerprint(target: Target) -> dict[str, str]:
    """Returns all of a target that can change a verdict.

    Paths are left out, as machines may keep one toolchain in different places.
    """
    return {"target": target.name, "arch": target.arch, **target.parts}


def differences(here: Mapping[str, str], there: Mapping[str, str], names: Iterable[str] | None = None) -> str:
    """Describes how two fingerprints differ, in `names` alone if given. Equal ones give an empty text."""
    return "; ".join(
        f"{name} is {there.get(name) or 'absent'} there and {here.get(name) or 'absent'} here"
        for name in sorted({*here, *there} if names is None else names)
        if here.get(name) != there.get(name)
    )


def resolve_like(target: Target, store: Store, environ: Mapping[str, str]) -> Target:
    """Returns this machine's own version of a target that was resolved on another."""
    on_card = target.info.uses_cards  # a card reports its own architecture
    options = Options(
        target="auto" if target.harness else target.name,
        depth="compile" if target.system_desc and not on_card else "run",
        arch=None if on_card else next((arch for arch in get_args(Arch) if arch == target.arch), None),
        machine=target.machine,
        plugin=target.plugin if not target.harness and os.path.isfile(target.plugin or "") else None,
        simulator=target.simulator,
        system_desc=target.system_desc,
        harness=target.harness,
    )
    found = resolve(options, store, environ)
    return with_board(found, target.board) if target.board else found
