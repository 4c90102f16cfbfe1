"""`ttchop setup`: installs the parts that ttchop does not bring."""

from typing import Annotated

import typer

from ttchop.cli.output import show
from ttchop.cli.typer_flags import CacheDir
from ttchop.records.machines import Arch

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)


@app.callback()
def setup() -> None:
    """Install what a target needs.

    \b
    Examples:
      ttchop setup runtime
      ttchop setup sim
    """


@app.command()
def runtime(cache_dir: CacheDir = None) -> None:
    """Install Tenstorrent's runtime, which runs models of any size on the mock card.

    It goes into TTCHOP_HOME, by default ~/.local/share/ttchop. It is safe to run again.

    \b
    Example:
      ttchop setup runtime
    """
    from ttchop.config.store import open_store
    from ttchop.setup.install import set_up_runtime
    from ttchop.targets.ttnn_wheel import home
    from ttchop_cache.notices import notify

    with open_store(cache_dir, remote="") as store:
        set_up_runtime(store, notify)
    show(f"The runtime is set up in {home()}. Builds use it from now on.")


@app.command()
def sim(
    simulator: Annotated[
        str | None, typer.Option(metavar="LIB.so", help="Install this simulator, and download none.")
    ] = None,
    arch: Annotated[Arch | None, typer.Option(help="The chip. Default: the file's, or blackhole.")] = None,
    sha256: Annotated[
        str | None, typer.Option(metavar="DIGEST", help="Load the simulator only if it has this SHA-256.")
    ] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Install Tenstorrent's runtime and simulator, for --target sim.

    They go into TTCHOP_HOME, by default ~/.local/share/ttchop. It is safe to run again.

    \b
    Examples:
      ttchop setup sim
      ttchop setup sim --simulator libttsim_wh.so --arch wormhole
    """
    import os

    from ttchop.config.store import open_store
    from ttchop.records.options import Options
    from ttchop.setup.install import set_up_simulator
    from ttchop.targets.ttnn_wheel import home
    from ttchop_cache.notices import notify

    options = Options(simulator=simulator and os.path.expanduser(simulator), arch=arch)
    with open_store(cache_dir, remote="") as store:
        chip = set_up_simulator(options, store, notify, sha256)
    show(f"The {chip} simulator is set up in {home()}, and added two tensors correctly.")
    show(f"Use it with: ttchop build model.py --target sim --arch {chip}")
