"""Lets the runtime go through a program on the mock without building its kernels.

The runtime starts the kernel compiler by a path under its root folder. So a worker is given another root,
which links to the real one but for that compiler. In its place is a script, which answers each request with a
sample: a real kernel for the same processor, built once for each plugin. The mock executes neither.

A skipped kernel can never be run. It is written only to a private scratch folder, which has a new name for
each build and which no other process is ever pointed at, so it stays harmless if a kill leaves it behind.
Only the samples last, and they are real kernels under a name that the runtime never looks for.
"""

import fcntl
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from ttchop.deps.variables import RUNTIME_ROOT
from ttchop.targets import sfpi
from ttchop.targets.environment import KERNEL_CACHE, has_space
from ttchop.text import one_line

_LONGEST_REASON = 300
# These would pass the script's answers on to a cache that real builds share.
_SHARING_VARIABLES = ("TT_METAL_CCACHE", "TT_METAL_JIT_SERVER")

# The runtime starts it in a folder that is named for the processor: once for each source file, with -MF, and
# then once to link.
_SCRIPT = """\
#!/bin/sh
processor=${{PWD##*/}}
case $PWD in */firmware/"$processor") kind=firmware ;; *) kind=kernel ;; esac
sample={samples}/$kind-$processor.elf
[ -f "$sample" ] || exec {compiler} "$@"
output= dependencies= last=
for word; do
    case $last in -o) output=$word ;; -MF) dependencies=$word ;; esac
    last=$word
done
[ -n "$dependencies" ] || exec cp "$sample" "$output"
: > "$output"
: > {used}
: > nothing
echo "$output: nothing" > "$dependencies"
"""


class CannotSkipError(Exception):
    """Kernels must be built with this toolchain. The message says why."""

    def notice(self, runtime: str) -> str:
        return f"Building kernels, as {runtime} cannot skip them: {one_line(str(self), _LONGEST_REASON)}"


class SkippedKernels:
    """One job slot's way to skip kernels.

    `environ` is that of a worker which builds them, and `kernels` the plugin's lasting folder.
    """

    def __init__(self, environ: Mapping[str, str], kernels: Path, scratch: Path) -> None:
        self._environ = environ
        self._samples = kernels / "samples"
        self._scratch = scratch
        self._used = scratch / "skipped"
        if has_space(scratch):
            raise CannotSkipError("it cannot start a script in the store, whose path has a space")
        if RUNTIME_ROOT not in environ:
            raise CannotSkipError("the folder of its runtime is not known")
        self._root = Path(environ[RUNTIME_ROOT]).absolute()
        if (found := sfpi.folder_for(self._root)) is None:
            raise CannotSkipError(f"its kernel compiler is not in {self._root / sfpi.IN_RUNTIME}")
        self._sfpi = found

    def set_up(self, pass_canary: Callable[[dict[str, str | None]], None]) -> None:
        """Makes the samples if there are none, and shows that skipping works. Raises CannotSkipError.

        `pass_canary` runs an addition with these variables. With none, it builds the kernels.
        """
        with self._samples.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self._samples.is_dir():
                pass_canary({})
                self._collect_samples()
        pass_canary(self.variables())
        if not self._used.exists():
            raise CannotSkipError("it does not look for its kernel compiler in its runtime's folder")

    def _collect_samples(self) -> None:
        """Takes samples from the kernels that have really been built.

        The smallest of each kind is taken, as the runtime refuses a program whose kernels are too large.
        """
        cache, found = Path(self._environ[KERNEL_CACHE]), {}
        for kind, pattern in (("firmware", "*/firmware/*/*.elf"), ("kernel", "*/kernels/*/*/*/*.elf")):
            built = (path for path in cache.glob(pattern) if path.stem == path.parent.name)
            for path in sorted(built, key=lambda path: -path.stat().st_size):
                found[f"{kind}-{path.name}"] = path
        if not any(name.startswith("kernel") for name in found):
            raise CannotSkipError(f"it leaves no kernels in {cache}")
        objcopy = (self._sfpi / sfpi.COMPILER).with_name("riscv-tt-elf-objcopy")
        with tempfile.TemporaryDirectory(dir=self._samples.parent) as staging:
            (made := Path(staging, "samples")).mkdir()
            for name, path in found.items():  # nine tenths of each is debug information
                command: list[str | Path] = [objcopy, "--strip-debug", path, made / name]
                if subprocess.run(command, capture_output=True).returncode:
                    raise CannotSkipError(f"{objcopy} cannot read {path}")
            made.rename(self._samples)

    def variables(self) -> dict[str, str | None]:
        """Makes another root and an empty cache, and returns the variables for them. None unsets one."""
        folder = Path(tempfile.mkdtemp(prefix="skipped-kernels-", dir=self._scratch))
        root = folder / "root"
        _link_all_but(self._root, root, sfpi.IN_RUNTIME)
        _link_all_but(self._sfpi, root / sfpi.IN_RUNTIME, sfpi.COMPILER)
        paths = {"samples": self._samples, "compiler": self._sfpi / sfpi.COMPILER, "used": self._used}
        quoted = {name: shlex.quote(str(path)) for name, path in paths.items()}
        script = root / sfpi.IN_RUNTIME / sfpi.COMPILER
        script.write_bytes(os.fsencode(_SCRIPT.format(**quoted)))
        script.chmod(0o700)
        return {
            **dict.fromkeys(name for name in self._environ if name.startswith(_SHARING_VARIABLES)),
            RUNTIME_ROOT: str(root),
            KERNEL_CACHE: str(folder / "cache"),
            "TT_METAL_DISABLE_XIP_DUMP": "1",  # a second copy of each kernel, for debuggers
        }


def _link_all_but(real: Path, copy: Path, left_out: Path) -> None:
    """Fills `copy` with links to all that is in `real`, but for the path `left_out` within it."""
    for part in left_out.parts:
        copy.mkdir(exist_ok=True)
        for entry in real.glob("*"):
            if entry.name != part:
                (copy / entry.name).symlink_to(entry)
        real, copy = real / part, copy / part
