"""`ttchop ops`."""

import csv

import pytest
from msgspec.structs import replace

from tests.report import records
from tests.runs.samples import FALLBACK, net, save, ttchop
from ttchop.records.verdict import Argument, AtenCall


@pytest.fixture
def suite(store):
    call = AtenCall("aten::fmax", "default", (Argument("tensor", shape=(4,), dtype="bfloat16"),))
    fallback = replace(FALLBACK, aten=call)
    models = {
        "a": records.failing(),
        "b": records.passing(),
        "=c": net({"x": ("X", fallback), "y": ("Y", fallback)}),
    }
    save(store, 1, *(records.model(analysis, name) for name, analysis in models.items()), tags=["suite"])


def rows(*arguments):
    names = ("passed", "failed", "fell_back", "undecided")
    return {
        row["torch_op"]: [row[name] for name in names]
        for row in ttchop("ops", *arguments, "--json").json()["ops"]
    }


def test_failures_come_first_and_a_shared_test_counts_once(suite):
    assert [" ".join(line.split()) for line in ttchop("ops").out.splitlines()] == [
        "TORCH OP STABLEHLO OP DTYPES PASSED FAILED FELL BACK UNDECIDED EVIDENCE MODELS",
        "aten::cbrt stablehlo.cbrt f32 0 1 0 0 - 1",
        "aten::fmax (on the host) bf16 0 0 2 0 - 1",
        "aten::abs stablehlo.abs f32 1 0 0 0 ran 2",
        "aten::negate stablehlo.negate f32 1 0 0 0 ran 2",
    ]
    assert rows("suite", "latest") == rows()


@pytest.mark.parametrize(
    ("filters", "ops"),
    [
        ("--op cb", "cbrt"),
        ("--op a* --op stablehlo.negate --outcome passed", "abs negate"),
        ("--op aten::fmax", "fmax"),
        ("--dtype bfloat16", "fmax"),
        ("--dtype f32 --outcome failed --outcome fell_back", "cbrt"),
        ("--model b", "abs negate"),
        ("--op nothing", ""),
    ],
)
def test_filters(suite, filters, ops):
    assert list(rows(*filters.split())) == [f"aten::{op}" for op in ops.split()]


def test_what_was_not_shown_to_work_is_no_pass(store):
    tests = records.passing().tests | {"abs": records.tested("abs", kind="inconclusive")}
    del tests["negate"]
    save(store, 1, records.passing(tests=tests))
    assert rows() == {"aten::abs": [0, 0, 0, 1], "aten::negate": [0, 0, 0, 1]}


def test_csv_holds_no_formula(suite):
    table = list(csv.DictReader(ttchop("ops", "--format", "csv").out.splitlines()))
    assert [(row["op"], row["fell_back"], row["models"]) for row in table[1:3]] == [
        ("", "2", "'=c"),
        ("stablehlo.abs", "0", "a b"),
    ]
