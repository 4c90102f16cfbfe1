"""Diff the graphs that two commits export. Exits with 1 if any differs.

    python -m benchmarks.graph_diff OLD [NEW] [--model FILE]... [--flag=--backward]...

Without NEW, the working tree is used. Without --model, the examples are.
"""

import argparse
import difflib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ttchop_cache import Store

ROOT = Path(__file__).parents[1]
SHOWN_LINES = 40


def checkout(commit: str | None, folder: Path) -> Path:
    """Returns a folder with a commit's files. None stands for the working tree."""
    if commit is None:
        return ROOT
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def graphs(commit: str | None, models: list[Path], flags: list[str]) -> dict[str, str]:
    """Builds the models with one commit's code. Returns the text of each graph, by its name."""
    with tempfile.TemporaryDirectory() as temporary:
        code, work = Path(temporary, "code"), Path(temporary, "work")
        code.mkdir()
        work.mkdir()
        code = checkout(commit, code)
        tables = (f"[models.m{n}]\nmodel = {json.dumps(str(path))}\n" for n, path in enumerate(models))
        (work / "ttchop.toml").write_text("".join(tables))
        environ = os.environ | {"PYTHONPATH": f"{code}{os.pathsep}{code / 'cache'}"}
        environ.setdefault("TTCHOP_KERNEL_DIR", str(ROOT / ".pytest_cache/kernels"))
        environ |= {"TTCHOP_SERVER": "0", "TTCHOP_REMOTE_CACHE": ""}
        command = ["build", "--target=mock", "--depth=compile", "--cache-dir=store", "--dir=out", *flags]
        done = subprocess.run(
            [sys.executable, "-m", "ttchop", *command], cwd=work, env=environ, capture_output=True, text=True
        )
        if not (work / "out/run.json").exists():
            raise SystemExit(f"{commit or 'the working tree'} made no run:\n{done.stderr}")
        found, runs = {}, json.loads((work / "out/run.json").read_text())["models"]
        with Store(work / "store") as store:
            for path, run in zip(models, runs, strict=True):
                if run.get("error"):  # two equal errors would pass for two equal graphs
                    raise SystemExit(f"{commit or 'the working tree'} cannot build {path}:\n{run['error']}")
                for unit in run["analysis"]["units"]:
                    for number, graph in enumerate(unit.get("graphs", ())):
                        name = f"{os.path.relpath(path)} {unit['occurrences'][0]} graph {number}"
                        found[name] = store.get_blob(graph["text"]).decode()
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--model", action="append", type=Path, help="a file with load_model and get_inputs")
    parser.add_argument("--flag", action="append", default=[], help="a further flag of `ttchop build`")
    given = parser.parse_args()

    models = [path.resolve() for path in given.model or sorted(ROOT.glob("examples/*.py"))]
    old, new = (graphs(commit, models, given.flag) for commit in (given.old, given.new))
    differing = [name for name in old | new if old.get(name) != new.get(name)]
    for name in differing:
        texts = (side.get(name, "").splitlines() for side in (old, new))
        lines = list(difflib.unified_diff(*texts, f"old {name}", f"new {name}", lineterm="", n=1))
        print(*(line[:200] for line in lines[:SHOWN_LINES]), sep="\n")
    print(f"{len(differing)} of {len(old | new)} graphs differ, in {len(models)} models")
    sys.exit(bool(differing) or not old)


if __name__ == "__main__":
    main()
