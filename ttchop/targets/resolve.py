"""From options to a target: find the plugin, choose for `auto`, and fingerprint what judges."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from ttchop.deps.files import content_digest
from ttchop.deps.installed import INSTALL_COMMAND, distribution
from ttchop.deps.variables import MOCK_DESCRIPTOR, SIMULATOR, variable_parts
from ttchop.errors import InputError, ToolError
from ttchop.records.options import Options
from ttchop.records.targets import Target
from ttchop.targets import fingerprint
from ttchop.targets.cards import VISIBLE_DEVICES, driver_version, visible_cards
from ttchop.targets.harness import checkout
from ttchop_cache import Store

# With these the plugin would skip the run and call it a success, or write its IR elsewhere.
_RESERVED_OPTIONS = ("backend", "dry_run", "export_path", "export_model_name")
# The targets that each of these flags goes with, besides auto.
_FITS = {"simulator": ("sim",), "system_desc": ("mock",), "harness": ("device",)}


def resolve(options: Options, store: Store, environ: Mapping[str, str] = os.environ) -> Target:
    name = _choose(options, environ)
    parts = variable_parts(environ, ("TT", "XLA_"))
    if options.harness:
        return _harness(options.harness, options, parts, store, environ)
    jaxlib = distribution("jaxlib")
    if jaxlib is None:
        raise ToolError(
            f"jaxlib is not installed. To get a toolchain that needs no card:\n  {INSTALL_COMMAND}"
        )
    parts["jaxlib"] = jaxlib.version
    if name == "cpu":
        if options.depth != "run":
            raise InputError("--target cpu compares numbers, so it needs --depth run")
        return Target(name="cpu", arch="cpu", plugin=None, label="XLA's CPU backend", parts=parts)
    plugin = _find_plugin(options)
    parts |= fingerprint.plugin_parts(plugin, store, environ)
    label = fingerprint.plugin_label(plugin)
    mock = Target(name="mock", arch=options.arch or "blackhole", plugin=plugin, label=label, parts=parts)
    if name == "device":
        return _on_cards(mock, options, environ)
    if name == "sim":
        return _on_simulator(mock, options, store, environ)
    if options.system_desc:
        if options.depth != "compile":
            raise InputError("--system-desc describes a card that is not here, so it needs --depth compile")
        return _with_system_desc(replace(mock, arch=options.arch or "unknown"), options.system_desc, store)
    if descriptor := environ.get(MOCK_DESCRIPTOR):
        parts = parts | {"descriptor": content_digest(_existing(descriptor, "cluster descriptor"), store)}
        return replace(mock, arch=_arch_in(descriptor, options), parts=parts)
    return mock


def has_card(environ: Mapping[str, str] = os.environ) -> bool:
    return bool(visible_cards(environ))


def _choose(options: Options, environ: Mapping[str, str]) -> str:
    for option in _RESERVED_OPTIONS:
        if option in options.compile_options:
            raise InputError(f"the compile option {option} is ttchop's own to set")
    name = options.target
    if name == "auto":
        name = "device" if options.harness else "sim" if options.simulator else "mock"
        if name == "mock" and not options.system_desc and visible_cards(environ, options.arch):
            name = "device"
    for field, targets in _FITS.items():
        if (
            getattr(options, field)
            and name not in targets
            and not (field == "system_desc" and options.harness)
        ):
            raise InputError(f"--{field.replace('_', '-')} does not go with the target {name}")
    return name


def _find_plugin(options: Options) -> str:
    if options.plugin:
        return _existing(options.plugin, "plugin")
    for name in (fingerprint.OFFICIAL, fingerprint.COMMUNITY):
        if found := fingerprint.installed_plugin(name):
            return found
    raise ToolError(
        f"no Tenstorrent plugin is installed. To get one that needs no card:\n  {INSTALL_COMMAND}"
    )


def _on_cards(target: Target, options: Options, environ: Mapping[str, str]) -> Target:
    cards = visible_cards(environ, options.arch)
    if not cards:
        kind = f"{options.arch} card" if options.arch else "card"
        instead = "--system-desc FILE --depth compile" if options.harness else "--target mock"
        raise ToolError(f"there is no {kind} in /dev/tenstorrent. {instead} needs none.")
    if len({(card.arch, card.board) for card in cards}) > 1:
        listed = ", ".join(f"{card} is {card.arch} {card.board}" for card in cards)
        raise InputError(
            f"a build needs cards of one kind, but {listed}. Choose with --arch or {VISIBLE_DEVICES}."
        )
    firmware = ", ".join(sorted({card.firmware for card in cards}))
    parts = target.parts | {"board": cards[0].board, "firmware": firmware, "driver": driver_version()}
    return replace(target, name="device", arch=cards[0].arch, parts=parts)


def _on_simulator(target: Target, options: Options, store: Store, environ: Mapping[str, str]) -> Target:
    given = options.simulator or environ.get(SIMULATOR)
    if not given:
        raise InputError("--target sim needs --simulator, the path of libttsim.so")
    library = _existing(given, "simulator")
    chip = _existing(os.path.join(os.path.dirname(library), "soc_descriptor.yaml"), "chip for the simulator")
    parts = {"simulator": content_digest(library, store), "descriptor": content_digest(chip, store)}
    return replace(
        target, name="sim", arch=_arch_in(chip, options), simulator=library, parts=target.parts | parts
    )


def _with_system_desc(target: Target, path: str, store: Store) -> Target:
    path = _existing(path, "system descriptor")
    return replace(
        target, system_desc=path, parts=target.parts | {"system_desc": content_digest(path, store)}
    )


def _harness(
    folder: str, options: Options, parts: dict[str, str], store: Store, environ: Mapping[str, str]
) -> Target:
    if options.compile_options or options.plugin:
        raise InputError(
            "--harness compiles with the checkout's own build, so it takes no --option or --plugin"
        )
    folder = os.path.abspath(folder)
    code = fingerprint.with_libraries(checkout.code(folder), store, environ)
    parts["harness"] = fingerprint.files_digest(code, store)
    if plugin := fingerprint.installed_plugin(fingerprint.OFFICIAL):  # the tt front end exports through it
        parts |= fingerprint.plugin_parts(plugin, store, environ)
    arch, label = options.arch or "unknown", "tt-xla's op-by-op harness"
    target = Target(name="mock", arch=arch, plugin=plugin, label=label, parts=parts, harness=folder)
    if not (options.system_desc and options.depth == "compile"):
        target = _on_cards(target, options, environ)
    descriptor = options.system_desc or checkout.saved_descriptor(folder, environ)
    return _with_system_desc(target, descriptor, store) if descriptor else target


def _existing(path: str, what: str) -> str:
    if not os.path.isfile(path):
        raise InputError(f"there is no {what} at {path}")
    return os.path.abspath(path)


def _arch_in(descriptor: str, options: Options) -> str:
    text = Path(descriptor).read_text(errors="replace")
    found = re.search(r"^[^#\n]*?(blackhole|wormhole)", text, re.I | re.M)
    arch = found[1].lower() if found else options.arch or "unknown"
    if options.arch not in (None, arch):
        raise InputError(f"--arch is {options.arch}, but {descriptor} describes a {arch} chip")
    return arch
