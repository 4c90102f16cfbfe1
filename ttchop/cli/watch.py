"""`ttchop watch`."""

import os
import sys

from ttchop.cli.flags import BuildFlags


def watch(flags: BuildFlags) -> None:
    """Build, and build again on each save, with the imports and the device kept warm.

    It takes the flags of `build` and gives the same results. Ctrl-C ends it.

    \b
    Example:
      ttchop watch model.py --depth compile
    """
    from dataclasses import replace

    from ttchop.cli.building import build_once
    from ttchop.cli.planning import planned, store_for
    from ttchop.cli.progress import Progress
    from ttchop.deps import files
    from ttchop.deps.watch import wait_for_change
    from ttchop.engine.session import Session
    from ttchop.engine.state import BuildState
    from ttchop.errors import TtchopError
    from ttchop.records.manifest import Manifest

    plan, settings, config = planned(flags)
    with (
        store_for(flags, config) as store,
        Progress() as progress,
        Session(store, replace(settings, keep_warm=True), progress) as session,
    ):
        while True:
            named = [str(plan.config)] if plan.config else []
            named += [file for spec in plan.specs for file in spec.files]
            roots = Manifest(files={os.path.abspath(path): files.state(path) for path in named})
            accounts: list[BuildState] = []
            try:
                plan = planned(flags).plan
                build_once(flags, plan, session, progress, accounts)
            except TtchopError as error:
                print(f"error: {error}", file=sys.stderr)
            for spec, account in zip(plan.specs, accounts, strict=False):
                session.warm(spec, account)
            print("Watching for changes. Ctrl-C ends it.", file=sys.stderr, flush=True)
            wait_for_change([roots, *(account.read for account in accounts)], store)
