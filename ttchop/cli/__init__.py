"""The command line. Commands import what they need when they run, so start-up stays short."""

import gc
import re
import signal
import sys

from ttchop.errors import InputError, ToolError, TtchopError

__all__ = ["main"]

_SKIP_THIS_COMMIT = 125


def main() -> None:
    gc.set_threshold(50_000)  # imports and records make many objects, and little garbage
    words = sys.argv[1:]
    # The original tool has no subcommand, and exits 0 whatever it finds.
    original = bool(words) and words[0].startswith("-") and any(w.startswith("--model-path") for w in words)
    words = ["build", *words] if original else words
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    code = _run(_with_fraction(words))
    if code in (InputError.exit_code, ToolError.exit_code) and words[:1] == ["build"] and "--bisect" in words:
        code = _SKIP_THIS_COMMIT
    gc.freeze()  # spares the collections at exit
    sys.exit(0 if original and code == 1 else code)


def _with_fraction(words: list[str]) -> list[str]:
    """Typer has no flag whose value may be left out."""
    following = [*words[1:], ""]
    return [
        "--recheck=1" if word == "--recheck" and not re.fullmatch(r"[\d.]+", after) else word
        for word, after in zip(words, following, strict=False)
    ]


def _dispatch(words: list[str]) -> None:
    from ttchop.cli.build import build
    from ttchop.cli.flags import quick_flags

    if words[:1] == ["build"] and (flags := quick_flags(words[1:])):
        build(flags)
    else:
        from ttchop.cli.app import make_app

        make_app(*words[:1])(words, prog_name="ttchop")


def _run(words: list[str]) -> int:
    try:
        _dispatch(words)
    except SystemExit as ending:
        return ending.code if isinstance(ending.code, int) else 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        import traceback

        from ttchop_cache import StoreError

        if isinstance(error, TtchopError | StoreError | OSError):
            print(f"error: {error}", file=sys.stderr)
        else:  # never Python's own exit code 1, which would say that the model fails
            print(f"error: a fault in ttchop itself:\n{traceback.format_exc()}", file=sys.stderr)
        return getattr(error, "exit_code", ToolError.exit_code)
    return 0
