"""`ttchop watch`: builds again whenever something that the last build read changes."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import msgspec

from ttchop.cli.build import build_once, open_session, open_store_of, plan_build
from ttchop.cli.flags import BuildFlags
from ttchop.errors import TtchopError, describe_error
from ttchop.records.targets import Residence


def watch(flags: BuildFlags) -> None:
    """Build, and build again on each save.

    It takes the flags of `build` and gives the same results. Ctrl-C ends it.

    \b
    Example:
      ttchop watch model.py --depth fit
    """
    from ttchop.deps import files
    from ttchop.deps.watch import wait_for_change
    from ttchop.engine.context.state import BuildState
    from ttchop.records.manifest import Manifest
    from ttchop_cache import StoreError

    plan, settings = plan_build(flags)
    with open_store_of(flags) as first_store, _residence(settings.machine.residence) as residence:
        machine = msgspec.structs.replace(settings.machine, residence=residence)
        while True:
            # These are watched even if the build fails before it has read them.
            named = [str(plan.config)] if plan.config else []
            named += [file for spec in plan.specs for file in spec.files]
            roots = Manifest(files={os.path.abspath(path): files.state(path) for path in named})
            states: list[BuildState] = []
            try:
                plan, settings = plan_build(flags)  # ttchop.toml may have changed, and its shared cache too
                settings = replace(settings, machine=machine)
                with open_store_of(flags) as store, open_session(store, settings) as (session, progress):
                    build_once(flags, plan, session, progress, states)
            except (TtchopError, StoreError, OSError) as error:
                print(f"error: {describe_error(error)}", file=sys.stderr)
            print("Watching for changes. Ctrl-C ends it.", file=sys.stderr, flush=True)
            wait_for_change([roots, *(state.all_read() for state in states)], first_store)


@contextmanager
def _residence(shared: Residence | None) -> Iterator[Residence]:
    """Yields where the fork servers stay. If they may not outlive a command, this one has its own."""
    if shared:
        yield shared
        return
    import tempfile

    from ttchop.workers.registry import Registry

    with tempfile.TemporaryDirectory(prefix="ttchop-watch-", ignore_cleanup_errors=True) as folder:
        try:
            yield Residence(folder, owner=os.getpid())
        finally:
            Registry(folder).stop()
