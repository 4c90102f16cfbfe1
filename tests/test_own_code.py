"""The digests of ttchop's own code: what changes them, and what does not."""

import re
import shutil

import pytest

from ttchop import own_code
from ttchop.engine.caches import keys
from ttchop.records.front_ends import IR_FILES, PYTORCH_FRONT_ENDS
from ttchop.records.options import ModelSpec
from ttchop.records.targets import TARGETS, Target
from ttchop_cache import Store

EVERY_TARGET = [
    Target(name=name, arch="", plugin=None, label="", parts={}, harness=harness)
    for name, harness in (*((name, None) for name in TARGETS), ("mock", "tt-xla"))
]
STEP = '''"""A step."""
import os
from typing import TYPE_CHECKING

import ttchop.whole
from ttchop.parts import inner

if TYPE_CHECKING:
    from ttchop.typed import Shape

def work(x):
    """Does it."""
    from ttchop.late import helper
    return helper(x) + 1
'''
SOURCES = {
    "__init__.py": "",
    "step.py": STEP,
    "whole.py": "",
    "late.py": "from ttchop.further import helper",
    "further.py": "",
    "typed.py": "",
    "unrelated.py": "",
    "parts/__init__.py": "",
    "parts/inner.py": "from .sibling import name\nfrom .. import above",
    "parts/sibling.py": "",
    "parts/deep/__init__.py": "",
    "parts/deep/leaf.py": "",
    "above.py": "",
}


def forget():
    """As a new process would."""
    for function in (own_code._files, own_code._modules, own_code._parse, own_code.files_digest):
        function.cache_clear()


@pytest.fixture
def digest_with(tmp_path, monkeypatch):
    """Gives a module's digest in a small package in which some files are replaced."""
    package = tmp_path / "ttchop"
    monkeypatch.setattr(own_code, "_PACKAGES", (str(package),))

    def digest(changes, module="ttchop.step", store=None):
        shutil.rmtree(package, ignore_errors=True)
        for name, text in (SOURCES | changes).items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_text(text)
        forget()
        return own_code.code_digest([module], store)

    yield digest
    forget()


def test_exactly_the_imported_modules_count(digest_with):
    before = digest_with({})
    counted = {name for name, text in SOURCES.items() if digest_with({name: text + "\nx = 1"}) != before}
    assert set(SOURCES) - counted == {
        "typed.py",
        "unrelated.py",
        "parts/deep/__init__.py",
        "parts/deep/leaf.py",
    }


def test_a_package_counts_with_all_that_lies_under_it(digest_with):
    assert digest_with({"parts/deep/leaf.py": "x = 1"}, "ttchop.parts") != digest_with({}, "ttchop.parts")


@pytest.mark.parametrize(
    ("old", "new"),
    [("import os", "# why\n\nimport os  # this"), ("Does it.", "Other words."), ("(x) + 1", "(\n x,\n)+1")],
)
def test_comments_docstrings_and_layout_do_not_count(digest_with, old, new):
    assert digest_with({"step.py": STEP.replace(old, new)}) == digest_with({})


def test_the_version_the_help_of_an_option_and_the_store_do_not_count(digest_with, tmp_path, monkeypatch):
    store = tmp_path / "ttchop_cache"
    store.mkdir()
    monkeypatch.setattr(own_code, "_PACKAGES", (*own_code._PACKAGES, str(store)))

    def digest(text, shapes="test", flag="--seed"):
        (store / "__init__.py").write_text(f"x = {text!r}")
        options = f"seed = Option({shapes!r}, {text!r}, 'N', {flag!r})"
        step = "import ttchop_cache, ttchop.records.options"
        version = f"__version__ = {text!r}"
        return digest_with({"__init__.py": version, "records/options.py": options, "step.py": step})

    assert digest("1") == digest("2")
    assert len({digest("2"), digest("2", shapes="export"), digest("2", flag="--other")}) == 3


@pytest.mark.parametrize("source", ["__version__ = '{}'", "x = Option('test', '{}')"])
def test_what_looks_like_the_version_or_help_counts_in_any_other_module(digest_with, source):
    assert digest_with({"step.py": source.format(1)}) != digest_with({"step.py": source.format(2)})


@pytest.fixture
def verdict_digests(monkeypatch):
    """Gives the digest of the code in each target's test keys, after an edit to one of ttchop's own files."""
    files, parse = own_code._files(), own_code._parse

    def digests(path="ttchop/__init__.py", old="", new=""):
        assert old.encode() in files[path]
        edited = files | {path: files[path].replace(old.encode(), new.encode(), 1)}
        with monkeypatch.context() as patch:
            patch.setattr(own_code, "_files", lambda: edited)
            [module] = (name for name, file in own_code._modules().items() if file == path)
            changed = parse.__wrapped__(module)
            patch.setattr(own_code, "_parse", lambda name: changed if name == module else parse(name))
            return [own_code.code_digest(keys.verdict_code(target)) for target in EVERY_TARGET]

    own_code.files_digest()  # so that it is not that of an edit
    own_code.covered_modules(name for target in EVERY_TARGET for name in keys.verdict_code(target))
    return digests


@pytest.mark.parametrize(
    "edit",
    [
        ("ttchop/__init__.py", '__version__ = "', '__version__ = "1'),
        ("ttchop/records/options.py", "The chip.", "Which chip."),
        (
            "ttchop/records/options.py",
            "    backward: ",
            "    new: Annotated[int, Option('test', '')] = 0\n    backward: ",
        ),
        ("ttchop/records/front_ends.py", "does not see", "misses"),
        ("ttchop/cli/setup.py", "The chip.", "Which chip."),
    ],
)
def test_a_version_a_help_text_or_a_new_option_keeps_every_targets_verdicts(verdict_digests, edit):
    assert verdict_digests(*edit) == verdict_digests()


@pytest.mark.parametrize("name", ["pools/retry", "records/kinds", "targets/diagnose", "workers/server"])
def test_an_edit_to_code_that_judges_discards_every_targets_verdicts(verdict_digests, name):
    edited = verdict_digests(f"ttchop/{name}.py", "\nfrom ", "\nx = 1\nfrom ")
    assert not set(edited) & set(verdict_digests())


def test_no_code_of_an_export_or_a_verdict_reads_what_its_digest_leaves_out():
    steps = [keys.verdict_code(target) for target in EVERY_TARGET]
    steps += [keys.export_code(ModelSpec(), name) for name in PYTORCH_FRONT_ENDS]
    steps += [keys.export_code(ModelSpec(ir=("a",)), IR_FILES)]
    for module in own_code.covered_modules(name for step in steps for name in step):
        source = own_code._files()[own_code._modules()[module]].decode()
        assert "ttchop.__version__" not in own_code._parse(module).imports, module
        assert not re.search(r"\bttchop\.__version__|\.help\b", source), module


def test_every_change_of_meaning_counts(digest_with):
    results = [
        "1",
        "1.0",
        "True",
        "'1'",
        "b'1'",
        "None",
        "0",
        "''",
        "[]",
        "()",
        "[[], 1]",
        "[[1]]",
        "-1",
        "x",
    ]
    results += ["f(x, y)", "f(x)(y)", "f(x, y=y)", "x[1:]", "x[:1]", "x[::1]", "{**x, 1: y}", "{1: x, **y}"]
    assert len({digest_with({"step.py": f"y = {result}"}) for result in results}) == len(results)


def test_a_misspelt_module_is_an_error(digest_with):
    with pytest.raises(LookupError, match=r"ttchop\.steps"):
        digest_with({}, "ttchop.steps")


def test_the_store_spares_the_parsing_until_a_file_changes(digest_with, tmp_path):
    with Store(tmp_path / "store") as store:
        first = digest_with({}, store=store)
        assert (digest_with({}, store=store), own_code._parse.cache_info().misses) == (first, 0)
        assert digest_with({"further.py": "x = 1"}, store=store) != first
