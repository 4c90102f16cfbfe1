"""The interface between a target and the rest of ttchop."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from ttchop.errors import TargetError
from ttchop.records.targets import Target, TargetInfo
from ttchop_cache import Store

# A build with no change resolves its target, and needs none of these. No backend imports Options either, as
# a new option would then discard every verdict. Options reach a test only through its Target and its Job.
if TYPE_CHECKING:
    from ttchop.records.job import Job
    from ttchop.records.options import Options
    from ttchop.targets.runner import Runner, RunnerSetup, ServerSetup
    from ttchop.workers.fork_server import ForkServer


class Backend(ABC):
    """The code of one target. It is BACKEND in the module that records/targets.py names."""

    worker: str  # the module of its fork server. The test key covers it, and the backend's own module

    @abstractmethod
    def resolve(self, name: str, options: "Options", store: Store, environ: Mapping[str, str]) -> Target:
        """Finds the target's files, and puts all that can change a verdict into `Target.parts`.

        Every build calls it, so it loads no part of the toolchain.
        """

    @abstractmethod
    def start_server(self, setup: "ServerSetup") -> "ForkServer":
        """Starts the fork server of `worker`."""

    @abstractmethod
    def runner(self, setup: "RunnerSetup") -> "Runner":
        """Returns the runner of one job slot."""

    def opened_by_plugin(self, target: Target) -> Target:
        """Returns the target that the plugin opens for this one's jobs, which is most often the same."""
        return target

    def notes(self, target: Target) -> tuple[str, ...]:
        """Returns what every report must say of the target, beyond its name."""
        return ()

    def variables(self, target: Target) -> dict[str, str]:
        """Returns the environment variables that point the toolchain at this target."""
        return {}

    def late_variables(self, target: Target, environ: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that can be worked out only once the plugin has been loaded."""
        return {}

    def warms_up(self, target: Target) -> bool:
        """Returns whether its first opening builds firmware, and can safely start before any job has come."""
        return False

    def opening_error(self, target: Target, output: str, cause: str) -> TargetError | None:
        """Returns the error for a failure to open that trying again cannot mend, if this is one."""
        return None

    def known_crash(self, job: "Job", exit_code: int, output: str) -> str | None:
        """Explains a crash at run time that is a known limit of the target and no fault of the program."""
        return None


def backend_of(info: TargetInfo) -> Backend:
    """Returns the backend that a row of the table names."""
    backend: Backend = import_module(info.module).BACKEND
    return backend
