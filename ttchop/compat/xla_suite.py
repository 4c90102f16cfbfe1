"""Turns the entries of tt-xla's test_config into the models of a ttchop.toml."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from ttchop.compat.xla_config import Entry, Fields, TestId
from ttchop.config.toml_text import Table, comment, table_lines
from ttchop.errors import InputError
from ttchop.records.machines import MACHINES, Arch
from ttchop.text import one_line

_LONGEST_NAME = 90  # leaves room for a digest within the 100 characters of a model's name
_LINK = re.compile(r"https?://[^\s<>\"'()]*[\w/]")


class Model(NamedTuple):
    """An entry that was carried over."""

    entry: Entry
    table: Table  # its keys in ttchop.toml, less its known failure


class Suite(NamedTuple):
    """What became of each entry."""

    arch: Arch
    models: dict[str, Model]  # by their names in ttchop.toml
    left_out: dict[str, list[str]]  # the names of the other entries, by the reason


def import_entries(entries: Sequence[Entry], zoo: Path, arch: Arch) -> Suite:
    """Returns a model for each entry that can be tested. It only looks whether a loader's file exists."""
    if not _is_path(str(zoo)) or not any(zoo.glob("**/loader.py")):
        raise InputError(f"--zoo {zoo} is not a checkout of tt-forge-models: no loader.py is in it")
    suite = Suite(arch, {}, {})
    carried = []
    last = {entry.name: entry for entry in entries}  # the one that tt-xla goes by
    for entry in entries:
        replaced = None if entry is last[entry.name] else "a later file has it too"
        if reason := replaced or _why_left_out(entry, zoo):
            suite.left_out.setdefault(reason, []).append(entry.name)
        elif entry.test:
            carried.append(
                Model(
                    entry, _table(entry.test, entry.fields, zoo) | _hardware(entry.test, entry.machine, arch)
                )
            )
    suite.models.update(zip(_model_names([model.entry.name for model in carried]), carried, strict=True))
    return suite


def as_toml(suite: Suite, defaults: Table | None = None) -> str:
    """Returns the text of the suite's ttchop.toml. Comments name all that was not carried over."""
    used = {model.entry.machine for model in suite.models.values()}
    machines = ", ".join(name for name in MACHINES if name in used)
    blocks = [
        [comment(f"Imported from tt-xla's test_config{machines and f', as it is for {machines}'}.")],
        table_lines("[defaults]", {"arch": suite.arch} | (defaults or {})),
    ]
    for name, (entry, table) in suite.models.items():
        remarks = [entry.name, *(f"Not carried over: {key}" for key in entry.unread)]
        blocks.append([*map(comment, remarks), *table_lines(f'[models."{name}"]', table)])
        if entry.fields.fails:
            known = table_lines(f'[[models."{name}".known]]', _known_failure(entry.fields))
            blocks.append([comment(_recorded(entry.fields)), *known])
    for reason, names in suite.left_out.items():
        blocks.append([comment(f"Left out ({reason}):"), *map(comment, names)])
    return "\n\n".join(map("\n".join, blocks)) + "\n"


def _why_left_out(entry: Entry, zoo: Path) -> str | None:
    if entry.test is None:
        return "not the name of a loader's test"
    if entry.test.framework != "pytorch":
        return "JAX"
    if entry.fields.status == "EXCLUDE_MODEL":
        return "excluded by tt-xla"
    if entry.machine not in entry.fields.machines:
        return f"supported_archs lacks {entry.machine}"
    if not entry.test.can_run_on(entry.machine):
        return "supported_archs names no machine with the chips that it needs"
    folder = Path(entry.test.folder)
    within_zoo = _is_path(entry.test.folder) and not folder.is_absolute() and ".." not in folder.parts
    if not (within_zoo and os.path.isfile(zoo / folder / "loader.py")):
        return "no such loader in the zoo"
    return None


def _is_path(text: str) -> bool:
    """Returns whether ttchop.toml would take a text as a path, and not as a file and a function."""
    return text.isprintable() and "::" not in text


def _hardware(test: TestId, machine: str, default: Arch) -> Table:
    """Returns the keys that say what a test runs on."""
    arch, sharded = MACHINES[machine].arch, test.parallelism != "single_device"
    return _given(
        {
            "arch": None if arch == default else arch,
            "machine": machine if sharded else None,
            "mesh": test.mesh,
            "parallel": test.parallelism.removesuffix("_parallel") if sharded else None,
        }
    )


def _table(test: TestId, fields: Fields, zoo: Path) -> Table:
    # tt-xla decodes only one token of one sequence, which is what a loader gives unasked.
    sizes = {"batch_size": test.batch or fields.batch_size, "seq_len": test.seq}
    if test.batch and test.mesh and test.batch_split == "dp":  # the name has the batch of one row of chips
        sizes["batch_size"] = test.batch * int(test.mesh.partition("x")[0])
    args: Table = {} if test.phase == "decode" else dict(sizes)
    args |= {"strategy": test.strategy, "batch_axis": "data" if test.batch_split == "dp" else None}
    args["experts"] = "tt_moe" if fields.inject_custom_moe else None
    compile_options = {
        "optimization_level": fields.optimization_level,
        "experimental_weight_dtype": "bfp_bf8" if fields.enable_weight_bfp8_conversion else None,
    }
    return _given(
        {
            "model": str(zoo / test.folder / "loader.py"),
            "variant": test.variant,
            "phase": test.phase,
            "args": _given(args) or None,
            "backward": test.mode == "training" or None,
            "compile_options": _given(compile_options) or None,
            "pcc": fields.required_pcc if fields.assert_pcc else -1,
        }
    )


def _known_failure(fields: Fields) -> Table:
    """Returns a known failure whose ticket is the link in the reason, or else the reason itself."""
    link = _LINK.search(fields.reason)
    ticket = link[0] if link else fields.reason.strip() or f"tt-xla lists it as {fields.status}"
    return _given({"ticket": ticket, "kind": fields.failure_kind})


def _recorded(fields: Fields) -> str:
    """Returns what tt-xla records of a failure."""
    statuses = ", ".join(filter(None, (fields.status, fields.bringup_status)))
    return f"{statuses}: {one_line(fields.reason) or 'no reason is given'}"


def _given(table: Table) -> Table:
    return {key: value for key, value in table.items() if value is not None}


def _model_names(entry_names: list[str]) -> list[str]:
    """Returns a name for each entry's model. They name folders, so they differ in more than case."""
    plain = [re.sub(r"/pytorch(?=-)|-single_device|-mesh_default", "", name) for name in entry_names]
    plain = [re.sub(r"(?<=-)(?:([td])(?:ensor|ata)_(p)arallel|mesh_)", r"\1\2", name) for name in plain]
    plain = [re.sub(r"[^A-Za-z0-9._+-]", "_", name.replace("/", "-")).lstrip(".+-") for name in plain]
    uses = Counter(name.lower() for name in plain)
    return [
        name
        if uses[name.lower()] == 1 and len(name) <= _LONGEST_NAME
        else f"{name[:_LONGEST_NAME]}-{xxhash.xxh32_hexdigest(ascii(entry_name).encode())}"
        for name, entry_name in zip(plain, entry_names, strict=True)
    ]
