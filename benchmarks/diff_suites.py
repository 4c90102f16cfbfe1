"""Time `ttchop diff` of two 100-model suites against `import torch`. Exits 1 if the diff is slower.

    python benchmarks/diff_suites.py [--work DIR]

Four real models are built twice, and each result fills a quarter of a suite. Nothing is equal between the
suites: every model changes its dtype, and so all of its ops, and one in four regresses. The diff gets no
gain from the repeats, as it reads and compares each model on its own.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from ttchop.records.run import Run
from ttchop.runs.codec import decode_run, encode_run
from ttchop.runs.history import save_run
from ttchop_cache import Store

MODELS = 100
REPEATS = 5
TTCHOP = [sys.executable, "-m", "ttchop"]
EXAMPLES = Path(__file__).parents[1] / "examples"
SUITE = """\
[defaults]
target = "mock"
depth = "compile"
dtype = "{dtype}"

[models]
resnet = {{ model = "resnet.py" }}
bert = {{ model = "bert.py" }}
gpt2 = {{ model = "gpt2.py" }}
llama = {{ model = "llama.py" }}
"""


def make_suite(work: Path, name: str, dtype: str, resnet: str) -> Run:
    """Save a suite in the store under the tag `name`, and as the folder `name`-folder."""
    (work / "ttchop.toml").write_text(SUITE.format(dtype=dtype))
    shutil.copyfile(EXAMPLES / resnet, work / "resnet.py")
    for file in ("bert.py", "gpt2.py", "llama.py"):
        shutil.copyfile(EXAMPLES / file, work / file)
    done = subprocess.run(
        [*TTCHOP, "build", "--dir", "out", "--cache-dir", "store"], cwd=work, stdout=sys.stderr
    )
    if done.returncode > 1:
        sys.exit("the models could not be built")
    built = decode_run((work / "out" / "run.json").read_bytes(), name)
    copies = range(MODELS // len(built.models))
    models = tuple(replace(model, name=f"{model.name}-{n}") for n in copies for model in built.models)
    run = replace(built, id=f"{built.id}0", models=models)
    with Store(work / "store") as store:
        save_run(store, run, [name])
    (work / f"{name}-folder").mkdir(exist_ok=True)
    (work / f"{name}-folder" / "run.json").write_bytes(encode_run(run))
    return run


def measure(work: Path) -> bool:
    make_suite(work, "old", "float32", "resnet18.py")
    run = make_suite(work, "new", "bfloat16", "running_max.py")
    modules = sum(len(model.analysis.modules) for model in run.models if model.analysis)
    print(f"{len(run.models)} models, {modules:,} modules, {len(encode_run(run)) / 1e6:.0f} MB a run")
    stored = [*TTCHOP, "diff", "old", "new", "--cache-dir", "store"]
    found = json.loads(subprocess.run([*stored, "--json"], cwd=work, capture_output=True).stdout)
    if len(found["regressed"]) < MODELS // 4:
        sys.exit("the diff missed the regressions")
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "diff of two folders": [*TTCHOP, "diff", "./old-folder", "./new-folder"],
        "diff of two saved runs": stored,
        **{f"  as {form}": [*stored, "--format", form] for form in ("json", "markdown", "html")},
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(REPEATS):  # in turns, so that other load falls on all alike
        for name, command in commands.items():
            start = time.perf_counter()
            done = subprocess.run(command, cwd=work, capture_output=True, text=True)
            seconds[name].append(time.perf_counter() - start)
            if done.returncode != (name != "import torch") or "Traceback" in done.stderr:
                sys.exit(f"{name} failed: {done.stderr}")
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:<24}{median:6.2f} s  (median of {REPEATS}; fastest {min(seconds[name]):.2f} s)")
    return max(medians.values()) == medians["import torch"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, help="keep the store here, so that the next run builds nothing")
    with tempfile.TemporaryDirectory() as scratch:
        work = parser.parse_args().work or Path(scratch)
        work.mkdir(parents=True, exist_ok=True)
        sys.exit(0 if measure(work) else 1)


if __name__ == "__main__":
    main()
