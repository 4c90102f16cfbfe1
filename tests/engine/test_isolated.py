"""An op that fails only alone is said to be gone only if the lowered graph shows that."""

import pytest

from tests.engine.scripted import WRONG, alone, at
from ttchop.records.job import Result
from ttchop.records.verdict import Verdict
from ttchop.report.advice import advice_on


def ttnn_of(text, ops):
    """Returns a TTNN graph with an op for each of these StableHLO ops that the text has."""
    lines = [
        f'    %{number} = "ttnn.{op}"(%arg0) : (tensor<4x8xf32>) -> tensor<4x8xf32> loc("-":{number}:5)'
        for number, line in enumerate(text.split("\n"), 1)
        for op in ops
        if f"stablehlo.{op}" in line
    ]
    return "\n".join(["module {", "  func.func @main(%arg0: tensor<4x8xf32>) {", *lines, "  }", "}"]).encode()


@pytest.mark.parametrize(
    ("lowered", "words"),
    [
        (["cosine"], "fused or folded"),
        (["sine", "cosine"], "wrong numbers on seeded values, and is still in the lowered graph"),
        ([], "does not show what became of it"),
    ],
)
def test_the_advice_follows_the_lowered_graph(tree, lowered, words):
    def whole_graph(job):
        if job.program.op == "graph":
            matched = Result(verdict=Verdict(stage="ran", evidence="matched"))
            return matched.with_files({"ttnn": ttnn_of(job.text, lowered)})
        return None

    tree.rules = [at("run", alone("sine", WRONG)), at("run", whole_graph)]
    analysis = tree.build(target="device")
    (finding,) = analysis.findings
    text = advice_on(finding, analysis).text
    assert (finding.kind, words in text, "needs no change" in text) == (
        "isolated_only",
        True,
        lowered == ["cosine"],
    )
