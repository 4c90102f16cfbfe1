"""The digests of ttchop's own code: what changes them, and what does not."""

import shutil

import pytest

from ttchop import own_code
from ttchop_cache import Store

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

    def digest(text, shapes="test"):
        (store / "__init__.py").write_text(f"x = {text!r}")
        step = f"import ttchop_cache\nseed = Option({shapes!r}, {text!r})"
        return digest_with({"__init__.py": f"__version__ = {text!r}", "step.py": step})

    assert digest("1") == digest("2") != digest("2", "export")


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
