import random
import subprocess
import sys
from typing import get_args

import pytest
import typer

from ttchop import __version__
from ttchop.cli.app import COMMANDS, make_app
from ttchop.cli.flags import BuildFlags, quick_flags
from ttchop.cli.planning import option_changes
from ttchop.cli.typer_flags import for_typer
from ttchop.records.options import Options


def ttchop(*words, **how):
    return subprocess.run([sys.executable, "-m", "ttchop", *words], capture_output=True, text=True, **how)


def test_version():
    assert ttchop("--version").stdout == f"ttchop {__version__}\n"


def test_each_command_has_an_example_in_its_help():
    commands = typer.main.get_command(make_app()).commands
    assert set(commands) == set(COMMANDS)
    for name, command in [*commands.items(), *commands["cache"].commands.items()]:
        assert "Example" in command.help and name in command.help.partition("Example")[2]


def test_the_shell_completes_commands_and_flags():
    def offers(*words):
        shell = {
            "_TTCHOP_COMPLETE": "complete_bash",
            "COMP_WORDS": " ".join(words),
            "COMP_CWORD": f"{len(words) - 1}",
        }
        return ttchop(env=shell).stdout.split()

    assert offers("ttchop", "d") == ["diff", "doctor"]
    assert offers("ttchop", "build", "--all") == ["--all-modules", "--allow-fallback"]


def test_each_option_has_a_flag():
    assert set(Options.__struct_fields__) - set(BuildFlags.__annotations__) == {"compile_options"}
    flags = quick_flags(["--option", "a=b=c", "--pcc", "0", "--host-budget=1KiB", "--backward"])
    wanted = {"compile_options": {"a": "b=c"}, "pcc": 0, "host_budget": 1024, "backward": True}
    assert option_changes(vars(flags)) == wanted


@pytest.mark.parametrize("words", [["--help"], ["--depth", "deep"], ["--pcc", "x"], ["--ro"], ["--dir"]])
def test_help_and_mistakes_are_left_to_typer(words):
    assert quick_flags(words) is None


def test_the_quick_parser_agrees_with_typer():
    def keep(flags: BuildFlags):
        seen.append(flags)

    seen, chance, app = [], random.Random(0), typer.Typer(add_completion=False)
    app.command()(for_typer(keep))
    command = typer.main.get_command(app)
    for _ in range(100):
        words = chance.sample(["a.py", "b c"], chance.randrange(3))
        for name, annotation in chance.choices(list(BuildFlags.__annotations__.items())[1:], k=6):
            kind, flag = annotation.__origin__, "--" + name.replace("_", "-")
            if kind is bool:
                words.append(flag)
                continue
            choices = [one for one in get_args(get_args(kind)[0]) if isinstance(one, str)]
            value = chance.choice(choices or ["1", "20"])
            words += chance.choice([[flag, value], [f"{flag}={value}"]])
        command.main(words, standalone_mode=False)
        assert quick_flags(words) == seen.pop()
