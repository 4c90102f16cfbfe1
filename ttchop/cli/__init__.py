"""The command line. Commands import what they need when they run, so start-up stays short."""

import gc
import re
import signal
import sys

from ttchop.errors import UNDECIDED_EXIT_CODE, InputError, ToolError, describe_error, exit_code_of

__all__ = ["main"]

_SKIP_THIS_COMMIT = 125  # the exit code that tells `git bisect run` so
_NO_ANSWER = (InputError.exit_code, ToolError.exit_code, UNDECIDED_EXIT_CODE)


def main() -> None:
    """Runs the command in sys.argv, and exits with its code."""
    gc.set_threshold(50_000)  # imports and records make many objects, and little garbage
    words = sys.argv[1:]
    # The original tool has no subcommand, and exits 0 whatever it finds.
    original = bool(words) and words[0].startswith("-") and any(w.startswith("--model-path") for w in words)
    words = ["build", *words] if original else words
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    code = _run(_with_recheck_value(words))
    if code in _NO_ANSWER and words[:1] == ["build"] and "--bisect" in words:
        code = _SKIP_THIS_COMMIT
    gc.freeze()  # spares the collections at exit
    sys.exit(0 if original and code in (1, UNDECIDED_EXIT_CODE) else code)


def _with_recheck_value(words: list[str]) -> list[str]:
    """Rewrites a bare --recheck as --recheck=1, since typer has no flag whose value may be left out."""
    following = [*words[1:], ""]
    return [
        "--recheck=1" if word == "--recheck" and not re.fullmatch(r"[\d.]+", after) else word
        for word, after in zip(words, following, strict=False)
    ]


def _dispatch(words: list[str]) -> None:
    """Runs the command. A well-formed `build` goes round typer, which is slow to import."""
    from ttchop.cli.flags import quick_flags

    if words[:1] == ["build"] and (flags := quick_flags(words[1:])):
        from ttchop.cli.build import build

        build(flags)
    else:
        from ttchop.cli.app import make_app

        make_app(*words[:1])(words, prog_name="ttchop")


def _run(words: list[str]) -> int:
    """Runs the command, prints the error that ends it if there is one, and returns the exit code."""
    try:
        _dispatch(words)
    except SystemExit as ending:
        return ending.code if isinstance(ending.code, int) else 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        print(f"error: {describe_error(error)}", file=sys.stderr)
        return exit_code_of(error)
    return 0
