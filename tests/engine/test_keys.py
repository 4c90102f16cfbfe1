"""Seeded properties of the keys: all that matters changes them, and nothing else does."""

import ast
import os
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

import ttchop.config.toml
from ttchop.deps import files
from ttchop.deps.check import changes
from ttchop.engine.caches.keys import build_parts, key_of_test
from ttchop.engine.walk.shrink import minimise
from ttchop.frontends.worker.code.source import SourceFile
from ttchop.records.job import Job, Tolerance
from ttchop.records.machines import ONE_CHIP
from ttchop.records.manifest import Manifest
from ttchop.records.options import ModelSpec, Options
from ttchop.records.targets import Target
from ttchop.targets.runner import CANARY
from ttchop_cache import Store

SOURCE = Path(ttchop.config.toml.__file__).read_text()
TARGET = Target(name="mock", arch="blackhole", plugin=None, label="", parts={"plugin": "1"})


def digests(source):
    return SourceFile(source.encode()).digests


@pytest.mark.parametrize("seed", range(3))
def test_comments_and_layout_change_no_functions_digest(seed):
    chance = random.Random(seed)
    lines = ast.unparse(ast.parse(SOURCE)).splitlines()
    laid_out = [
        line + chance.choice(["", "  # why", "\n", "\n\n# note"]) * ('"""' not in line) for line in lines
    ]
    assert digests("\r\n".join(laid_out)) == digests(SOURCE)


@pytest.mark.parametrize("seed", range(8))
def test_an_edit_changes_the_digest_of_its_own_function_alone(seed):
    chance, tree = random.Random(seed), ast.parse(SOURCE)
    function = chance.choice([node for node in tree.body if isinstance(node, ast.FunctionDef)])
    chance.choice([node for node in ast.walk(function) if isinstance(node, ast.Name)]).id += "_"
    before, after = digests(SOURCE), digests(ast.unparse(tree))
    assert {name for name in before if before[name] != after[name]} == {function.name}


def other(value):
    if isinstance(value, bool):
        return not value
    return {dict: {"a": "b"}, tuple: ("a",), int: 7, float: 0.5}.get(type(value), "other")


def test_each_option_and_each_part_of_the_target_is_in_the_builds_key(tmp_path):
    store = Store(tmp_path)

    def key(options, target=TARGET):
        spec = ModelSpec(model="/m.py::a", inputs="/m.py::b", options=options)
        return build_parts(spec, target, "torch-xla", store).key

    plain = Options()
    assert key(replace(plain, target="mock")) == key(plain)  # `auto` counts as what it chose
    names = set(Options.__struct_fields__) - {"target"}
    keys = [key(replace(plain, **{name: other(getattr(plain, name))})) for name in names]
    keys += [
        key(plain, replace(TARGET, **change)) for change in ({"name": "sim"}, {"arch": "x"}, {"parts": {}})
    ]
    assert len({key(plain), *keys}) == len(keys) + 1


def test_each_field_of_a_job_is_in_the_tests_key():
    def key(values=None, **fields):
        return key_of_test({}, replace(CANARY, **fields), values)

    # The text counts through the program, the sample through its digest, and no timeout is stored.
    assert key(text="other", sample="/a/file", timeout=1) == key()
    fields = set(Job.__struct_fields__) - {"text", "sample", "timeout"}
    found = [key(), key("values"), *(key(**{name: other(getattr(CANARY, name))}) for name in fields)]
    found += [key(program=replace(CANARY.program, text="other")), key(tolerance=Tolerance(0.9, None))]
    assert len(set(found)) == len(found)
    assert key(compile_options={"a": "1", "b": "2"}) == key(compile_options={"b": "2", "a": "1"})


def test_a_manifest_notices_exactly_the_files_that_differ(tmp_path):
    def edit(path):
        text = chance.choice([None, "", "one", "two"])
        path.unlink(missing_ok=True)
        if text is not None:
            path.write_text(text)
            os.utime(path, ns=(1, 1))
        return text

    chance, paths = random.Random(0), [tmp_path / name for name in "abcd"]
    with Store(tmp_path / "store") as store:
        for _ in range(50):
            before = list(map(edit, paths))
            manifest = Manifest(files={str(path): files.state(str(path)) for path in paths})
            differing = [path.name for path, old in zip(paths, before, strict=True) if edit(path) != old]
            assert [line.split()[1] for line in changes(manifest, store, str(tmp_path))] == differing


@pytest.mark.parametrize("seed", range(10))
def test_shrinking_keeps_just_what_the_failure_needs(seed):
    chance = random.Random(seed)
    items = list(range(chance.randrange(3, 80)))
    needed = sorted(chance.sample(items, chance.randint(1, 3)))
    assert minimise(items, lambda rest: set(needed) <= set(rest)) == needed


def test_a_copy_of_a_default_gives_the_key_of_the_default():
    copied = replace(CANARY, program=replace(CANARY.program, mesh=(*ONE_CHIP,)))
    other = replace(CANARY, program=replace(CANARY.program, mesh=(1, 2)))
    first, second, third = (key_of_test({}, job, None) for job in (CANARY, copied, other))
    assert first == second != third
