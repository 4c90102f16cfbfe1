"""`ttchop server`: lists and stops the resident workers."""

import typer

from ttchop.cli.output import show, show_json, show_table
from ttchop.cli.typer_flags import Json
from ttchop.config.residents import residents_folder
from ttchop.text import count

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)

_NONE = "No resident worker is running."


@app.callback()
def server() -> None:
    """List or stop the workers that stay between builds.

    \b
    Example:
      ttchop server status
    """


@app.command()
def status(json: Json = False) -> None:
    """List the resident workers, with what each holds.

    \b
    Example:
      ttchop server status --json
    """
    from ttchop.report.json import JSON_FORMAT
    from ttchop.workers.registry import Registry
    from ttchop_cache import format_size

    listed = Registry(residents_folder()).statuses()
    if json:
        show_json({"format": JSON_FORMAT, "servers": listed})
    elif not listed:
        show(_NONE)
    else:
        rows = [
            [
                str(one.pid),
                f"idle for {one.idle_seconds} s" if one.idle_seconds else one.state,
                format_size(one.bytes) if one.bytes else "",
                one.holds,
            ]
            for one in listed
        ]
        show_table(["PID", "STATE", "MEMORY", "HOLDS"], rows)


@app.command()
def stop() -> None:
    """End the resident workers. One that a build is using ends with that build.

    \b
    Example:
      ttchop server stop
    """
    from ttchop.workers.registry import Registry

    stopped, in_use = Registry(residents_folder()).stop()
    said = [f"Stopped {count(stopped, 'resident worker')}."] if stopped else []
    if in_use:
        said.append(f"{count(in_use, 'resident worker')} will end with the build that is running.")
    show(" ".join(said) or _NONE)
