"""Builds chosen entries of tt-xla's test_config on the mock card, and compares the results with the card's.

Any other flag goes to `ttchop build`, as in --jobs=1 or --budget=600.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.agreement.judge import judge
from benchmarks.agreement.tables import Row, as_markdown
from ttchop.compat.xla_config import Entry, read_entries
from ttchop.compat.xla_suite import Suite, as_toml, import_entries
from ttchop.errors import InputError, ToolError, TtchopError
from ttchop.records.options import CONFIG_FILE
from ttchop.records.run import Run
from ttchop.runs.folders import open_folder

_HERE = Path(__file__).parent
_ARCH = "blackhole"
# A card runs the whole model and computes on the host what it must, so the rest would only take time.
_OPTIONS = {"target": "mock", "depth": "fit", "root_only": True, "allow_fallback": True, "shrink_budget": 0}


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.agreement", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--tt-xla", type=Path, required=True, metavar="DIR", help="a checkout of tt-xla")
    parser.add_argument("--zoo", type=Path, required=True, metavar="DIR", help="one of tt-forge-models")
    parser.add_argument("--entries", type=Path, default=_HERE / "entries.txt", metavar="FILE")
    parser.add_argument("--only", action="append", metavar="TEXT", help="entries with this in their names")
    parser.add_argument("--front-end", default="dynamo")
    parser.add_argument(
        "--dir", type=Path, default=Path("out/agreement"), help="for the suite and its reports"
    )
    given, build_flags = parser.parse_known_args(words)

    entries = _chosen_entries(given.tt_xla, given.entries, given.only or [""])
    folder = given.dir.absolute()
    suite = import_entries(entries, _zoo_with_stand_ins(given.zoo, folder), _ARCH)
    for reason, names in suite.left_out.items():
        raise InputError(f"{names[0]} cannot be built: {reason}")
    run = _build(suite, folder, given.front_end, build_flags)
    cards = {name: model.entry.fields for name, model in suite.models.items()}
    print(as_markdown([Row(one.name, cards[one.name], judge(cards[one.name], one)) for one in run.models]))
    toolchains = [model.analysis.toolchain for model in run.models if model.analysis]
    for one in sorted({f"{one.plugin} on the {one.target}, front end {one.front_end}" for one in toolchains}):
        print(f"Judged by {one}.")


def _chosen_entries(tt_xla: Path, listing: Path, parts: list[str]) -> list[Entry]:
    """Returns the listed entries whose names hold any of `parts`."""
    files = sorted(tt_xla.glob("tests/runner/test_config/torch*/*.yaml"))
    if not files:
        raise InputError(f"{tt_xla} is not a checkout of tt-xla: it has no tests/runner/test_config")
    entries = {entry.name: entry for entry in read_entries(files, _ARCH)}
    listed = [line for line in listing.read_text().splitlines() if line and not line.startswith("#")]
    names = [name for name in listed if any(part in name for part in parts)]
    if not names:
        raise InputError(f"no entry of {listing} has {' or '.join(parts)} in its name")
    for name in names:
        if name not in entries or entries[name].fields.status == "UNSPECIFIED":
            raise InputError(f"{tt_xla} records no result for {name}")
    return [entries[name] for name in names]


def _zoo_with_stand_ins(zoo: Path, folder: Path) -> Path:
    """Returns a copy of the zoo whose package installs the stand-ins. Its loaders are unchanged."""
    if not (zoo / "base.py").is_file():
        raise InputError(f"{zoo} is not a checkout of tt-forge-models: it has no base.py")
    copy = folder / "zoo-with-stand-ins"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(zoo, copy, ignore=shutil.ignore_patterns(".git", "__pycache__"))
    shutil.copy(_HERE / "stand_ins.py", copy)
    with (copy / "__init__.py").open("a") as package:
        package.write("\nfrom . import stand_ins\n\nstand_ins.install()\n")
    return copy


def _build(suite: Suite, folder: Path, front_end: str, flags: list[str]) -> Run:
    """Builds the suite with the command, whose progress goes to stderr, and returns the run."""
    (folder / CONFIG_FILE).write_text(as_toml(suite, _OPTIONS | {"front_end": front_end}), encoding="utf-8")
    command = [sys.executable, "-m", "ttchop", "build", "--json", "--dir=reports", *flags]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=False)
    # The folder may still hold an earlier run, which must not pass for this one.
    opened = open_folder(str(folder / "reports"))
    if opened is None or opened.run.id != json.loads(done.stdout or "{}").get("run"):
        raise ToolError(f"the build saved no run, and exited with {done.returncode}")
    return opened.run


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except TtchopError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
