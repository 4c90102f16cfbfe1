"""`ttchop watch`: builds again whenever something that the last build read changes."""

import os
import sys
from contextlib import suppress
from dataclasses import replace

from ttchop.cli.build import build_once, open_session, plan_build
from ttchop.cli.flags import BuildFlags
from ttchop.errors import TtchopError, describe_error


def watch(flags: BuildFlags) -> None:
    """Build, and build again on each save, with the imports and the device kept warm.

    It takes the flags of `build` and gives the same results. Ctrl-C ends it.

    \b
    Example:
      ttchop watch model.py --depth fit
    """
    from ttchop.deps import files
    from ttchop.deps.watch import wait_for_change
    from ttchop.engine.state import BuildState
    from ttchop.records.manifest import Manifest
    from ttchop_cache import StoreError

    plan, settings = plan_build(flags)
    with open_session(flags, replace(settings, keep_warm=True)) as (session, progress):
        while True:
            # These are watched even if the build fails before it has read them.
            named = [str(plan.config)] if plan.config else []
            named += [file for spec in plan.specs for file in spec.files]
            roots = Manifest(files={os.path.abspath(path): files.state(path) for path in named})
            states: list[BuildState] = []
            try:
                plan, _ = plan_build(flags)  # ttchop.toml may have changed
                build_once(flags, plan, session, progress, states)
            except (TtchopError, StoreError, OSError) as error:
                print(f"error: {describe_error(error)}", file=sys.stderr)
            for spec, state in zip(plan.specs, states, strict=False):
                with suppress(StoreError, OSError):  # the next build reports it
                    session.warm(spec, state)
            print("Watching for changes. Ctrl-C ends it.", file=sys.stderr, flush=True)
            wait_for_change([roots, *(state.read for state in states)], session.store)
