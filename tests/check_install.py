"""`make check-install`: install ttchop as users do, outside the checkout, and use it.

    python tests/check_install.py [PYTHON]

The git URL gives what is committed. It takes some minutes and 8 GB, so pytest does not run it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
UV = Path(sys.executable).with_name("uv")
MODEL = """\
import torch

class Pool(torch.nn.Module):
    def forward(self, x):
        return x.cummax(-1).values

def load_model():
    return torch.nn.Sequential(torch.nn.Linear(32, 32), Pool())

def get_inputs():
    return torch.randn(32, 32)
"""


def run(*command, code=0):
    print("$", *command, flush=True)
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == code, f"exit code {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def install(name, python, requirement):
    run(UV, "venv", "--python", python, name)
    run(UV, "pip", "install", "--python", name, requirement)
    return f"{name}/bin/ttchop"


def check(python):
    run(UV, "build", "--wheel", "--out-dir", "dist", CHECKOUT)
    wheel = next(Path("dist").resolve().glob("*.whl"))
    Path("model.py").write_text(MODEL)
    for name, source in (("from-wheel", wheel.as_uri()), ("from-git", f"git+{CHECKOUT.as_uri()}")):
        ttchop = install(name, python, f"ttchop[standalone] @ {source}")
        flags = ("--no-cache", "--depth", "compile", "--tag", name, "--dir", f"out-{name}", "--json")
        (finding,) = json.loads(run(ttchop, "build", "model.py", *flags, code=1).stdout)["findings"]
        assert (finding["torch_op"], finding["modules"], finding["source"]) == (
            "aten::cummax",
            ["1"],
            "model.py:5",
        )
        shutil.rmtree(name)

    ttchop = install("core", python, str(wheel))
    assert not list(Path("core").glob("lib/*/site-packages/torch"))
    assert list(Path("core").glob("lib/*/site-packages/ttchop/py.typed"))
    assert json.loads(run(ttchop, "diff", "from-wheel", "out-from-git", "--json").stdout)["regressed"] == []
    run(ttchop, "report", "from-wheel", "--dir", "again")
    page = "analysis_report.html"
    assert Path("again", page).read_bytes() == Path("out-from-wheel", page).read_bytes()
    assert "pip install 'ttchop[standalone]'" in run(ttchop, "build", "model.py", code=3).stderr
    print("The wheel and the git URL build a model. The core alone runs diff and report.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.pop("PYTHONPATH", None)
        os.environ |= {"TTCHOP_CACHE_DIR": f"{folder}/store", "TTCHOP_REMOTE_CACHE": ""}
        check(sys.argv[1] if len(sys.argv) > 1 else os.path.realpath(sys.executable))
