"""Results of a sharded model, built by hand as the engine would give them."""

from msgspec.structs import replace

from tests.report.records import analysis_of, blob, finding, graph, stablehlo, tested, unit
from ttchop.ir.shardings import with_shardings
from ttchop.records.machines import MACHINES
from ttchop.records.memory import Memory, MemoryUse
from ttchop.records.module_paths import ROOT
from ttchop.records.options import Options
from ttchop.records.sharding import Collective, OpSharding, Replicated, Sharding
from ttchop.records.verdict import Tensor

GIB = 2**30
OPS = [("abs", "stem"), ("cbrt", "block.suspect")]
REDUCE = Collective(op="all_reduce", module="block.suspect", source="model.py:14", count=80, bytes=2**21)
SHARDINGS = (
    OpSharding('operand 1x32x6x64xbf16 (None, None, "model", None)', (1, 32, 6, 64), ((), (), (1,), ())),
    OpSharding("result 64xbf16 replicated", (64,), ()),
)


def account(weights, machine="p300"):
    """That of a chip with so many GiB of weights, and 1 GiB of activations."""
    usable, peak = MACHINES[machine].usable_bytes, (weights + 1) * GIB
    sizes = {"weights_bytes": weights * GIB, "peak_bytes": peak, "bfloat16_bytes": peak, "op_bytes": GIB}
    return Memory(dram_bytes=usable, usable_bytes=usable, **sizes)


def weight(gibibytes, *spec):
    return Tensor((gibibytes * 2**14, 2**15), "bf16", "parameter", spec=spec)


def sharded(machine="p300", mesh=None, *, source="specs", axes=("batch", "model"), **fields):
    """A model that passes, with 10 GiB of weights on each chip."""
    mesh = mesh or MACHINES[machine].meshes[0]
    test = tested("abs", "cbrt", whole=True)
    text = blob(with_shardings(stablehlo("abs", "cbrt"), mesh, [((1,),)]))
    program = replace(test.program, text=text, mesh=mesh, inputs=(Tensor((32,), "f32", spec=((1,),)),))
    test = replace(test, program=program, verdict=replace(test.verdict, memory=account(10, machine)))
    whole = graph("root", *OPS)
    whole = replace(whole, text=text, ops=tuple(replace(use, test=None) for use in whole.ops))
    units = [unit("mod_000_full_model", ROOT, "Net", "success", whole)]
    for path in ("stem", "block", "block.suspect"):
        units.append(unit(f"mod_{path}", path, "Part", "inherited_success"))
    defaults = {
        "options": Options(machine=machine),
        "command": ("ttchop", "build", "model.py", "--machine", machine),
        "sharding": Sharding(mesh=mesh, axes=axes, source=source, replicated=(Replicated("embed", 2 * GIB),)),
        "collectives": (REDUCE,),
        "memory_use": {ROOT: MemoryUse(10 * GIB, 0, GIB)},
    }
    return analysis_of(units, {"root": test}, **defaults | fields)


def refused(*machine, message="failed to legalize", at="block.suspect", shardings=SHARDINGS, **fields):
    """The same model, whose graph the compiler refuses at the op of one module."""
    analysis, op = sharded(*machine, **fields), next(op for op, path in OPS if path == at)
    verdict = tested(op, kind="unsupported", message=message).verdict
    found = finding(
        id=f"unsupported-{op}",
        op=f"stablehlo.{op}",
        torch_op=f"aten::{op}",
        modules=(at,),
        message=message,
        tests=("root",),
        shardings=shardings,
    )

    def judged(one, path):
        status = "failed" if path == ROOT or at.startswith(path) else "skipped"
        return replace(one, status=status, evidence=None)

    return replace(
        analysis,
        modules=tuple(judged(one, one.path) for one in analysis.modules),
        units=tuple(judged(one, one.occurrences[0]) for one in analysis.units),
        tests={"root": replace(analysis.tests["root"], verdict=verdict)},
        findings=(found,),
        collectives=(),
        memory_use={},
    )
