"""The measurement of agreement with real cards counts nothing as an agreement that is none."""

import pytest
from msgspec.structs import replace

from benchmarks.agreement.judge import judge
from benchmarks.agreement.tables import Row, as_markdown
from tests.report import records
from tests.runs.samples import FALLBACK, MEMORY, net
from ttchop.compat.xla_config import Fields
from ttchop.records.run import ModelRun, Work

PASSES = Fields(status="EXPECTED_PASSING")
SORT = records.finding(op="stablehlo.sort", message="failed to legalize operation 'stablehlo.sort'")
RANK = records.finding(id="rank", kind="runtime_error", message="TT_FATAL: the 3 tiles are not aligned")


def fails(reason, stage=None):
    return Fields(status="KNOWN_FAILURE_XFAIL", reason=reason, bringup_status=stage)


def built(*findings, evidence="fits", **fields):
    return ModelRun(name="net", analysis=net({"a": ("A", *findings)}, evidence, **fields), work=Work())


NOT_LOADED = ModelRun(name="net", analysis=None, work=Work(), error="No module named 'timm'")


@pytest.mark.parametrize(
    ("card", "model", "outcome"),
    [
        (PASSES, built(), "agreement"),
        (PASSES, built(replace(FALLBACK, fails=False)), "agreement"),
        (PASSES, built(SORT), "false alarm"),
        (PASSES, built(evidence="compiled"), "undecided"),
        (PASSES, built(replace(SORT, kind="inconclusive", fails=False)), "undecided"),
        (PASSES, built(complete=False), "not built"),
        (PASSES, NOT_LOADED, "not built"),
        (fails("No module named 'timm'"), NOT_LOADED, "not built"),
        (fails("PCC is 0.2"), built(), "miss"),
        (fails("PCC is 0.2"), built(SORT), "other cause"),
        (fails("Out of Memory"), built(SORT, complete=False), "undecided"),
        (fails("failed to legalize operation 'ttir.sort'"), built(MEMORY, SORT), "agreement"),
        (fails("failed to legalize operation 'ttir.gather'"), built(SORT), "other cause"),
        (fails("Out of Memory: 9 B DRAM buffer"), built(MEMORY), "agreement"),
        (fails("Out of Memory: 9 B L1 buffer"), built(MEMORY), "other cause"),
        (fails("the 8 tiles are not aligned", "FAILED_TTMLIR_COMPILATION"), built(RANK), "agreement"),
        (fails(""), built(RANK), "other cause"),
    ],
)
def test_the_outcome(card, model, outcome):
    assert judge(card, model).outcome == outcome


def test_the_tables_count_by_kind_and_show_both_reasons():
    wrong = fails("PCC | low", "INCORRECT_RESULT")
    cases = [(wrong, built()), (PASSES, built(SORT)), (wrong, built()), (wrong, built(SORT))]
    text = as_markdown([Row(f"m{n}", card, judge(card, model)) for n, (card, model) in enumerate(cases)])
    assert "| miss | INCORRECT_RESULT, mismatch | passes | 2 |" in text
    assert "| false alarm | passes | unsupported | 1 |" in text
    [other] = [line for line in text.splitlines() if line.startswith("| m3 | other cause |")]
    assert "PCC \\| low" in other and SORT.message in other
    assert "Of 4 entries, 3 fail on the card: agreement 0, false alarm 1, miss 2, other cause 1," in text
