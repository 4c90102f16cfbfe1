"""The command line: its flags, where they come from, and what they choose."""

import io
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path
from typing import get_args

import pytest
import typer

import ttchop_cache
from tests.report import records
from tests.runs import samples
from ttchop import __version__, api
from ttchop.cli.app import COMMANDS, make_app
from ttchop.cli.build import open_store_of, plan_build
from ttchop.cli.flags import BuildFlags, expand_options, quick_flags
from ttchop.cli.progress import Progress, estimate
from ttchop.cli.typer_flags import for_typer
from ttchop.config.store import open_store
from ttchop.records.options import Options, flag_of
from ttchop_cache import Store
from ttchop_cache.notices import notify, warn

BUILD_FLAGS = expand_options(BuildFlags.__annotations__)
ONE_MODEL = '[models.net]\nmodel = "model.py"\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder, with an empty store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TTCHOP_CACHE_DIR", str(tmp_path / "store"))
    return tmp_path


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
    assert set(Options.__struct_fields__) <= set(BUILD_FLAGS)
    flags = quick_flags(["--option", "a=b=c", "--pcc", "0", "--host-budget=1KiB", "--backward"])
    wanted = {"compile_options": {"a": "b=c"}, "pcc": 0, "host_budget": 1024, "backward": True}
    assert flags.options == wanted


NEW_FIELDS = """
    style: Annotated[Literal["wide", "deep"], Option("test", "A choice.")] = "wide"
    loud: Annotated[bool, Option("test", "A switch.")] = False
    tries: Annotated[int, Option("test", "A number.", "N", range=Range(0, 9))] = 0
    room: Annotated[int, Option("test", "A size.", "SIZE", size=True)] = 3 * 1024**2
    table: Annotated[str | None, Option("test", "A path.", "FILE", path=True)] = None
    skip: Annotated[tuple[str, ...], Option("test", "A list.", "OP")] = ()
    pairs: Annotated[dict[str, str], Option("test", "Pairs.", "KEY=VALUE", flag="--pair")] = {}

    def shaping("""

# It prints the options that would reach the engine, or else what the user is told.
SHOW_OPTIONS = """
import json, sys, msgspec, ttchop.builder
from ttchop import api, cli

def build_run(session, plan, states=None):
    print(msgspec.json.encode(plan.specs[0].options).decode())
    sys.exit(0)

ttchop.builder.build_run = build_run
if sys.argv[1] == "api":
    api.build("model.py", **json.loads(sys.argv[2]))
cli.main()
"""


def test_a_new_field_of_options_is_a_flag_a_key_and_a_keyword_with_no_other_edit(folder):
    for package in (Path(api.__file__).parent, Path(ttchop_cache.__file__).parent):
        shutil.copytree(package, folder / package.name)
    declarations = folder / "ttchop/records/options.py"
    declarations.write_text(declarations.read_text().replace("\n    def shaping(", NEW_FIELDS))

    def run(*words):
        return subprocess.run([sys.executable, "-c", SHOW_OPTIONS, *words], capture_output=True, text=True)

    given = {"style": "deep", "loud": True, "tries": 2, "room": 1024, "table": "t", "skip": ["a", "b"]}
    given["pairs"] = {"x": "1"}
    wanted = given | {"table": str(folder / "t")}
    words = shlex.split("--style deep --loud --tries 2 --room 1K --table t --skip a --skip b --pair x=1")
    assert json.loads(run("build", "model.py", *words).stdout) == wanted  # by the quick parser
    assert json.loads(run("watch", "model.py", *words).stdout) == wanted  # by typer
    assert json.loads(run("api", json.dumps(given)).stdout) == wanted

    defaults = (
        '[defaults]\nstyle = "deep"\nloud = true\nroom = 1024\ntable = "t"\nskip = "a"\npairs = { x = 1 }\n'
    )
    (folder / "ttchop.toml").write_text(defaults + ONE_MODEL + 'skip = ["b"]\ntries = 2')
    assert json.loads(run("build").stdout) == wanted
    assert "--tries must be between 0 and 9" in run("build", "--tries=10").stderr
    (folder / "ttchop.toml").write_text(ONE_MODEL + "tries = 10")
    assert "models.net.tries must be between 0 and 9" in run("build").stderr

    shown = " ".join(run("build", "--help").stdout.split())
    assert "--style <wide|deep> A choice. Default: wide. --loud A switch. --tries" in shown
    assert "--tries N A number. Default: 0. --room SIZE A size. Default: 3MiB. --table" in shown


@pytest.mark.parametrize("command", ["build", "watch"])
@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--budget=0", "--budget must be more than 0"),
        ("--budget=inf", "--budget must be a finite number"),
        ("--jobs=0", "--jobs must be more than 0"),
        ("--recheck=1.5", "--recheck must be between 0 and 1"),
        ("--pcc=-2", "--pcc must be between -1 and 1"),
        ("--max-error=-1", "--max-error must be 0 or more"),
        ("--host-budget=0", "--host-budget must be more than 0"),
        ("--host-budget=big", "--host-budget: 'big' is not a size: write it like 500M or 10GiB"),
        ("--option=a", "--option takes KEY=VALUE, not 'a'"),
    ],
)
def test_a_bad_value_is_refused_by_the_name_of_its_flag(folder, command, flag, said):
    done = samples.ttchop(command, "model.py", flag)
    assert (done.code, done.err) == (2, f"error: {said}\n")


def test_lists_and_pairs_add_up_from_the_defaults_to_a_model_to_a_flag(folder):
    (folder / "ttchop.toml").write_text(
        '[defaults]\ndepends = "a"\ncompile_options = { x = 1, y = 1, z = 1 }\npcc = 0.1\n'
        + ONE_MODEL
        + 'depends = ["b", "a"]\ncompile_options = { y = 2, z = 2 }\npcc = 0.2\n'
    )
    plan, _ = plan_build(quick_flags(["--depends=c", "--option=z=3", "--pcc=0.3"]))
    assert plan.specs[0].options == Options(
        depends=(f"{folder}/a", f"{folder}/b", f"{folder}/c"),
        compile_options={"x": "1", "y": "2", "z": "3"},
        pcc=0.3,
    )


def test_a_build_without_a_config_file_loads_no_parser_for_one(folder):
    script = (
        "import sys; from ttchop.cli import build, flags; from ttchop.config.store import open_store\n"
        "build.plan_build(flags.quick_flags(['model.py'])); open_store(use_config=True).close()\n"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "ttchop.config.toml" in loaded and not loaded & {"tomllib", "difflib", "typer"}


@pytest.mark.parametrize("words", [["--help"], ["--depth", "deep"], ["--pcc", "x"], ["--ro"], ["--dir"]])
def test_help_and_mistakes_are_left_to_typer(words):
    assert quick_flags(words) is None


SAMPLE_VALUES = {"args": ["a=1", "b=c"], "compile_options": ["a=1", "b=c=d"], "recheck": ["1", "0.5"]}


def test_the_quick_parser_agrees_with_typer():
    def keep(flags: BuildFlags):
        seen.append(flags)

    seen, chance, app = [], random.Random(0), typer.Typer(add_completion=False)
    app.command()(for_typer(keep))
    command = typer.main.get_command(app)
    for _ in range(100):
        words = chance.sample(["a.py", "b c"], chance.randrange(3))
        for name, annotation in chance.choices(list(BUILD_FLAGS.items())[1:], k=6):
            kind, flag = annotation.__origin__, flag_of(name)
            if kind is bool:
                words.append(flag)
                continue
            choices = [one for one in get_args(get_args(kind)[0]) if isinstance(one, str)]
            value = chance.choice(choices or SAMPLE_VALUES.get(name, ["1", "20"]))
            words += chance.choice([[flag, value], [f"{flag}={value}"]])
        command.main(words, standalone_mode=False)
        assert quick_flags(words) == seen.pop()


@pytest.mark.parametrize(
    ("words", "variables", "file_read_only", "wanted"),
    [
        ([], {}, False, ("file", False)),
        ([], {"TTCHOP_REMOTE_CACHE": "variable"}, False, ("variable", False)),
        (["--remote-cache=flag"], {"TTCHOP_REMOTE_CACHE": "variable"}, False, ("flag", False)),
        (["--remote-cache="], {"TTCHOP_REMOTE_CACHE": "variable"}, False, (None, False)),
        ([], {"TTCHOP_REMOTE_CACHE": ""}, False, (None, False)),
        (["--remote-read-only"], {}, False, ("file", True)),
        ([], {"TTCHOP_REMOTE_READ_ONLY": "1"}, False, ("file", True)),
        (["--remote-cache=flag"], {"TTCHOP_REMOTE_READ_ONLY": "0"}, True, ("flag", True)),
    ],
)
def test_which_shared_cache_a_build_uses(folder, monkeypatch, words, variables, file_read_only, wanted):
    top = f'remote_cache = "file"\nremote_read_only = {json.dumps(file_read_only)}\n'
    (folder / "ttchop.toml").write_text(top + ONE_MODEL)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    flags = quick_flags(["model.py", *words])
    with open_store_of(flags) as store:
        assert (store.remote and os.path.basename(store.remote), store.read_only) == wanted


def test_only_a_caller_that_asks_gets_the_config_files_shared_cache(folder):
    (folder / "ttchop.toml").write_text('remote_cache = "team"\nremote_read_only = true\n' + ONE_MODEL)
    with open_store() as store:
        assert (store.remote, store.read_only) == (None, False)


@pytest.mark.parametrize(
    "words",
    [["report", "nightly", "--dir=out"], ["ir", "full_model", "--run=nightly"], ["ops", "nightly"]],
    ids=lambda words: words[0],
)
def test_a_command_that_reads_a_run_finds_it_in_the_config_files_shared_cache(folder, words):
    samples.save(folder / "other", 1, records.failing(), tags=["nightly"])
    with Store(folder / "other", str(folder / "team")) as store:
        store.push(None)
    assert "no run, tag or folder is named 'nightly'" in samples.ttchop(*words).err
    (folder / "ttchop.toml").write_text('remote_cache = "team"\n' + ONE_MODEL)
    done = samples.ttchop(*words)
    assert done.code == 0 and done.out, done.err


def test_a_notice_erases_the_progress_line_and_gets_a_line_of_its_own(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def fileno(self):
            return 2

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(os, "get_terminal_size", lambda _: os.terminal_size((80, 24)))
    with redirect_stderr(Terminal()) as screen:
        with Progress() as progress:
            progress.model(None, 1, 1)
            progress.stage("testing")
            warn("the cache is slow")
        notify("afterwards")
    assert "testing\r\x1b[Kwarning: the cache is slow\n" in screen.getvalue()
    assert (
        screen.getvalue().endswith("\r\x1b[Kafterwards\n") and "\x1b[K\r\x1b[Kafter" not in screen.getvalue()
    )


def test_progress_names_the_model_and_what_it_waits_for(capsys):
    with Progress() as progress:
        progress.model("bert", 3, 12)
        progress.stage("testing")
        progress.counts(1, 4, 9)
        progress.waiting_for("stablehlo.convolution")
        progress._show()
    last = capsys.readouterr().err.splitlines()[-1].partition("] ")[2]
    assert (
        last
        == "model 3 of 12, bert: testing: 1 module, 4 of 9 programs tested, waiting for stablehlo.convolution"
    )


@pytest.mark.parametrize(
    ("results", "left", "now", "seconds"),
    [
        (range(0, 20, 2), 5, 19, 10),
        (range(0, 18, 2), 5, 17, None),  # too few results
        (range(0, 20, 2), 5, 21, None),  # the present test is slower than any before
        (range(0, 20, 2), 1, 19, None),  # the last is the whole graph, which is like no op
    ],
)
def test_an_estimate_needs_grounds(results, left, now, seconds):
    assert estimate(list(results), left, now) == seconds
