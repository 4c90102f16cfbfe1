"""What must hold for any program, tried on seeded random ones."""

import jax
import numpy as np
import pytest

from tests.ir.programs import ARGUMENTS, SHAPES, random_steps, write
from ttchop.ir.text import without_locations
from ttchop.ir.worker import mlir
from ttchop.ir.worker.printer import generic_text
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.split import Splitter
from ttchop.targets.pjrt.worker.client import Host

pytestmark = pytest.mark.parametrize("seed", range(len(SHAPES) + 5))


def split(source):
    """Splits a program, with each op's line in the source as the index of its origin."""
    blobs = {}
    splitter = Splitter(read_graphs(mlir.parse(source))["main"], blobs)
    return splitter, splitter.split(lambda op: mlir.line_of(op.location)), blobs


def test_every_occurrence_keeps_its_origin(seed):
    written = write(*random_steps(seed), style=seed)
    _, graph, blobs = split(without_locations(written.text))
    assert sorted((op.program.op, line) for op in graph.ops for line in op.steps) == written.tested
    whole = blobs[graph.program.text].decode().splitlines()
    for op in graph.ops:
        assert len(op.lines) == len(op.steps)
        assert all(op.program.op in whole[line - 1] for line in op.lines)


def test_programs_do_not_depend_on_names_locations_order_or_form(seed):
    steps, returned = random_steps(seed)
    plain = write(steps, returned).text
    sources = [plain, write(steps, returned, style=seed).text, mlir.portable(plain)]
    first, *others = [{op.program: len(op.steps) for op in split(source)[1].ops} for source in sources]
    assert others == [first, first]


def test_each_program_stands_alone_and_is_its_own_canonical_form(seed):
    _, graph, blobs = split(write(*random_steps(seed), style=seed).text)
    for program in (graph.program, *(op.program for op in graph.ops)):
        text = blobs[program.text].decode()
        assert "loc(" not in text
        assert program.outputs
        assert {tensor.dtype for tensor in program.inputs + program.outputs} == {"i32"}
        _, again, texts = split(text)
        assert texts[again.program.text].decode() == text


@pytest.mark.slow
def test_the_whole_and_its_ops_in_turn_compute_what_the_source_does(seed):
    jax.config.update("jax_platforms", "cpu")  # the plugin must not load in this process
    evaluate = Host().evaluate
    source = write(*random_steps(seed)).text
    given = list(np.random.default_rng(seed).integers(-9, 9, (ARGUMENTS, 2, 2), np.int32))
    wanted = evaluate(source, given)
    splitter, _, _ = split(source)
    known = {value: given[value.position] for value in splitter.graph.arguments}
    whole = evaluate(generic_text(splitter.graph, mark=False), known.values())
    np.testing.assert_array_equal(whole, wanted)
    for op in splitter.tested_ops():
        part = splitter.part([op])
        results = evaluate(generic_text(part, mark=False), [known[value] for value in part.arguments])
        known.update(zip(part.results, results, strict=True))
    np.testing.assert_array_equal([known[value] for value in splitter.graph.results], wanted)
