"""`ttchop build`."""

import sys

from ttchop.cli.flags import BuildFlags


def build(flags: BuildFlags) -> None:
    """Test a model's ops on Tenstorrent's toolchain, doing again only what changed.

    Exits 0 if nothing failed, 1 if the model has failures, 2 for bad input, and 3 if the tool or the
    toolchain could not do the job.

    \b
    Examples:
      ttchop build model.py
      ttchop build model.py --depth compile --explain
      ttchop build --model-path net.py::make --inputs-path net.py::sample --dir out
      ttchop build --ir collected_irs
    """
    from ttchop.cli.building import build_once
    from ttchop.cli.planning import planned, store_for
    from ttchop.cli.progress import Progress
    from ttchop.engine.session import Session

    plan, settings, config = planned(flags)
    with (
        store_for(flags, config) as store,
        Progress() as progress,
        Session(store, settings, progress) as session,
    ):
        built, code = build_once(flags, plan, session, progress, [])
    unfinished = any(not (model.analysis and model.analysis.complete) for model in built.run.models)
    sys.exit(3 if flags.bisect and unfinished and not code else code)
