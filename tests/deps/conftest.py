import os
import subprocess
import sys
import textwrap
from contextlib import chdir
from pathlib import Path

import pytest

from ttchop.deps.check import changes, edited_meanwhile
from ttchop.records.manifest import Manifest
from ttchop.records.packing import unpack

PRELUDE = "import os, sys, subprocess, ctypes\nfrom pathlib import Path\nlibc = ctypes.CDLL(None)\n"


class Folder:
    """A folder in which scripts are recorded, and whose files then change."""

    def __init__(self, home):
        self.home, self.path = home, home / "work"
        self.path.mkdir()

    def shell(self, command):
        env = os.environ | {"PY": sys.executable}
        subprocess.run(["sh", "-ec", command], cwd=self.path, env=env, check=True)

    def record(self, code, before=()):
        script, output = self.home / "script.py", self.home / "manifest"
        script.write_text(PRELUDE + textwrap.dedent(code))
        command = [*before, sys.executable, "-P", Path(__file__).with_name("record.py"), script, output]
        subprocess.run(command, cwd=self.path, check=True)
        self.manifest, self.notes = unpack(output.read_bytes(), tuple[Manifest, list[str]])

    def changes(self):
        with chdir(self.path):
            return list(changes(self.manifest, None, str(self.path)))

    def edited_meanwhile(self):
        with chdir(self.path):
            return edited_meanwhile(self.manifest, None, str(self.path))


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return Folder(tmp_path_factory.mktemp("shared"))
