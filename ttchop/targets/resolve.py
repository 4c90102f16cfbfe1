"""From options to a target: chooses one for `auto`, and has its backend resolve it."""

import os
from collections.abc import Mapping

from ttchop.errors import InputError
from ttchop.records.compile_options import RESERVED, meant_by
from ttchop.records.depths import skips_kernels
from ttchop.records.options import OPTIONS, Options, flag_of
from ttchop.records.targets import TARGETS, WITH_CARD, WITHOUT_CARD, Target, TargetInfo, target_info
from ttchop.targets.backend import backend_of
from ttchop.targets.cards import cards_of_machine, visible_cards
from ttchop.targets.machine_choice import with_arch_of_machine
from ttchop_cache import Store


def resolve(options: Options, store: Store, environ: Mapping[str, str] = os.environ) -> Target:
    """Returns the target that the options ask for, as this machine has it."""
    options = with_arch_of_machine(options)
    for option in options.compile_options:
        if option in RESERVED:
            raise InputError(f"the compile option {option} is ttchop's own to set")
        if meant := meant_by(option):
            raise InputError(f"there is no compile option {option}. Did you mean {meant}?")
    owners = _owners_of_given_options(options)
    name = _automatic(options, owners, environ) if options.target == "auto" else options.target
    info = target_info(name, bool(options.harness))
    for option in owners:
        if option not in info.own_options:
            raise InputError(f"{flag_of(option)} does not go with the target {name}")
    if options.harness and not info.uses_cards:
        raise InputError(f"--harness does not go with the target {name}")
    return for_depth(backend_of(info).resolve(name, options, store, environ), options, store, environ)


def for_depth(
    target: Target, options: Options, store: Store, environ: Mapping[str, str] = os.environ
) -> Target:
    """Returns the target itself, or the mock of its chip if the options' depth skips the kernels."""
    if not (target.info.has_mock and skips_kernels(options.depth)):
        return target
    from ttchop.targets.mock import mock_of

    return mock_of(target, options, store, environ)


def likely_target(options: Options) -> TargetInfo:
    """Returns the row of the target that the options ask for, without looking for its files."""
    owners = _owners_of_given_options(options)
    name = _automatic(options, owners, {}) if options.target == "auto" else options.target
    return target_info(name, bool(options.harness))


def has_card() -> bool:
    return bool(visible_cards(os.environ))


def _owners_of_given_options(options: Options) -> dict[str, str]:
    """Maps each given option that belongs to one target to that target's name."""
    owners = {option: name for name, info in TARGETS.items() for option in info.own_options}
    return {option: owners[option] for option in OPTIONS if option in owners and getattr(options, option)}


def _automatic(options: Options, owners: dict[str, str], environ: Mapping[str, str]) -> str:
    """Returns the target that `auto` stands for: that of a given option, else the cards if they suffice."""
    if options.harness:
        return WITH_CARD
    if owners:
        return next(iter(owners.values()))
    enough = cards_of_machine(visible_cards(environ, options.arch), options.machine)
    return WITH_CARD if enough else WITHOUT_CARD
