"""Whether another machine would judge a program as this one does."""

import os
from collections.abc import Iterable, Mapping
from typing import get_args

from ttchop.own_code import code_digest
from ttchop.records.options import Arch, Options
from ttchop.records.targets import Target
from ttchop.targets.resolve import resolve
from ttchop_cache import Store


def own_code() -> str:
    return code_digest(["ttchop.pools", "ttchop.targets"])


def fingerprint(target: Target) -> dict[str, str]:
    """Paths are left out: machines may keep one toolchain in different places."""
    return {"target": target.name, "arch": target.arch, **target.parts}


def differences(here: Mapping[str, str], there: Mapping[str, str], names: Iterable[str] | None = None) -> str:
    return "; ".join(
        f"{name} is {there.get(name) or 'absent'} there and {here.get(name) or 'absent'} here"
        for name in sorted({*here, *there} if names is None else names)
        if here.get(name) != there.get(name)
    )


def resolve_like(target: Target, store: Store, environ: Mapping[str, str]) -> Target:
    """This machine's own version of a target that was resolved on another."""
    chosen = target.name != "device"  # a card says for itself what it is
    options = Options(
        target="auto" if target.harness else target.name,
        depth="compile" if target.name == "mock" and target.system_desc else "run",
        arch=next((arch for arch in get_args(Arch) if chosen and arch == target.arch), None),
        plugin=target.plugin if not target.harness and os.path.isfile(target.plugin or "") else None,
        simulator=target.simulator,
        system_desc=target.system_desc,
        harness=target.harness,
    )
    return resolve(options, store, environ)
