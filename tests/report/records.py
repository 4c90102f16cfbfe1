"""Runs built by hand, for what a real build cannot be made to give."""

from msgspec.structs import replace

from ttchop.records.module_paths import ROOT
from ttchop.records.options import KnownFailure, Options
from ttchop.records.run import (
    Analysis,
    Finding,
    KnownOutcome,
    ModelRun,
    Module,
    ModuleGraph,
    OpUse,
    Origin,
    Provenance,
    Run,
    Signature,
    Snippet,
    Toolchain,
    UniqueModule,
    Work,
)
from ttchop.records.verdict import Argument, AtenCall, Comparison, Program, Tensor, Test, Verdict
from ttchop.report.folder import write_run
from ttchop_cache import digest

BLOBS = {}
T = "tensor<4xf32>"
MESSAGE = "failed to legalize operation 'stablehlo.cbrt'"


def blob(text):
    BLOBS[digest(text.encode())] = text.encode()
    return digest(text.encode())


def stablehlo(*ops):
    """A chain of ops; the first is on line 3."""
    names = ["%arg0", *(f"%{n}" for n in range(len(ops)))]
    body = "".join(f"    %{n} = stablehlo.{op} {names[n]} : {T}\n" for n, op in enumerate(ops))
    head = f"module {{\n  func.func @main(%arg0: {T}) -> {T} {{\n"
    return f"{head}{body}    return {names[-1]} : {T}\n  }}\n}}\n"


def lowered(dialect, *ops):
    """The same chain in another dialect, with each op located at its StableHLO line."""
    names = ["%arg0", *(f"%{n}" for n in range(len(ops)))]
    body = "".join(
        f'    %{n} = "{dialect}.{op}"({names[n]}) : ({T}) -> {T} loc(#loc{n})\n' for n, op in enumerate(ops)
    )
    aliases = "".join(f'#loc{n} = loc("-":{n + 3}:10)\n' for n in range(len(ops)))
    head = f"// {dialect}\nmodule {{\n  func.func @main(%arg0: {T}) -> {T} {{\n"
    return f"{head}{body}    return {names[-1]} : {T}\n  }}\n}}\n{aliases}"


def tested(*ops, kind=None, message=MESSAGE, whole=False):
    tensors = (Tensor((4,), "f32"),)
    program = Program(blob(stablehlo(*ops)), "graph" if whole else f"stablehlo.{ops[0]}", tensors, tensors)
    if kind == "unsupported":
        log = blob(f"log of {ops}\n")
        trace = f"error: {message}\nnote: see current operation"
        return Test(program, Verdict(stage="stablehlo", kind=kind, message=message, trace=trace, log=log))
    irs = {"ttir": blob(lowered("ttir", *ops)), "ttnn": blob(lowered("ttnn", *ops))}
    if kind:
        evidence = "compiled" if kind == "inconclusive" else None
        return Test(program, Verdict(stage="compiled", kind=kind, evidence=evidence, message=message, **irs))
    return Test(program, Verdict(stage="ran", evidence="ran", seconds={"compile": 0.25, "run": 0.5}, **irs))


tested.__test__ = False


def graph(key, *ops):
    """`ops` are (name, module) pairs, in order."""
    uses = []
    for op in dict.fromkeys(name for name, _ in ops):
        places = [(line, module) for line, (name, module) in enumerate(ops, 3) if name == op]
        origins = tuple(Origin(module, f"aten::{op}", "model.py:14") for _, module in places)
        uses.append(OpUse(op, f"stablehlo.{op}", origins, tuple(line for line, _ in places)))
    return ModuleGraph(text=blob(stablehlo(*(name for name, _ in ops))), test=key, ops=tuple(uses))


def unit(name, path, class_name, status, *graphs, **fields):
    signature = Signature(
        input_shapes=("4",),
        input_dtypes=("float32",),
        output_shapes=("4",),
        output_dtypes=("float32",),
        parameters={"kernel_size": [3, 3], "bias": True},
    )
    evidence = "ran" if status.endswith("success") else None
    log = blob(f"exported {name}\n") if graphs else None
    aten = blob("%1 = aten.abs.default(%0) : f32[4]\n%2 = aten.neg.default(%1) : f32[4]\n")
    defaults = {"occurrences": (path,), "evidence": evidence, "log": log, "aten": aten if graphs else None}
    return UniqueModule(
        id=name,
        key=name,
        class_name=class_name,
        signature=signature,
        status=status,
        graphs=graphs,
        **defaults | fields,
    )


def modules_of(units):
    return tuple(
        Module(
            path=path,
            parent=None if path == ROOT else path.rpartition(".")[0] or ROOT,
            class_name=one.class_name,
            container=one.class_name == "Sequential",
            status=one.status,
            evidence=one.evidence,
            units=(one.id,),
            note="never called" if one.status == "skipped" else "",
        )
        for one in units
        for path in one.occurrences
    )


def analysis_of(units, tests, findings=(), **fields):
    defaults = {
        "model_class": "Net",
        "model": "model.py::load_model",
        "command": ("ttchop", "build", "model.py"),
        "analysed_at": "2026-02-10T14:03:07.123456+01:00",
        "hostname": "bench",
        "options": Options(),
        "toolchain": Toolchain(
            front_end="torch-xla",
            target="mock",
            arch="blackhole",
            plugin="jax-tt-plugin 0.1.3 (community build)",
            parts={"torch": "2.9.0", "jaxlib": "0.10.2"},
        ),
        "provenance": Provenance(),
        "modules": modules_of(units),
        "snippets": {"model.py:14": Snippet(13, ("def forward(self, x):", "    return cbrt(x)", ""))},
        "seconds": {"capture": 2.0, "export": 1.0, "test": 5.0},
        "notes": ("The mock computes no numbers.",),
    }
    return Analysis(units=tuple(units), tests=tests, findings=tuple(findings), **defaults | fields)


def finding(**fields):
    defaults = {
        "id": "unsupported-cbrt",
        "kind": "unsupported",
        "fails": True,
        "op": "stablehlo.cbrt",
        "torch_op": "aten::cbrt",
        "modules": ("block.suspect",),
        "source": "model.py:14",
        "origins": (Origin("block.suspect", "aten::cbrt", "model.py:14"),),
        "message": MESSAGE,
        "trace": f"error: {MESSAGE}\nnote: see current operation",
        "stage": "stablehlo",
        "tests": ("cbrt",),
        "aten": AtenCall("aten::abs", "default", (Argument("tensor", shape=(4,), dtype="float32"),)),
    }
    return Finding(**defaults | fields)


STEM = [("abs", "stem.first"), ("abs", "stem.first"), ("negate", "stem.second")]


def failing(**fields):
    """Net holds a `stem` that passes and a `block` whose `suspect` has an op that the compiler refuses."""
    suspect = ("cbrt", "block.suspect")
    units = [
        unit("mod_000_full_model", ROOT, "Net", "failed", graph("root", *STEM, suspect)),
        unit("mod_001_stem", "stem", "Stem", "success", graph("stem", *STEM)),
        unit("mod_002_first", "stem.first", "Abs", "inherited_success"),
        unit("mod_003_second", "stem.second", "Neg", "inherited_success"),
        unit("mod_004_block", "block", "Sequential", "failed"),
        unit("mod_005_suspect", "block.suspect", "Suspect", "failed", graph("suspect", suspect)),
        unit("mod_006_spare", "spare", "Linear", "skipped"),
    ]
    tests = {
        "abs": tested("abs"),
        "negate": tested("negate"),
        "cbrt": tested("cbrt", kind="unsupported"),
        "root": tested("abs", "abs", "negate", "cbrt", kind="unsupported", whole=True),
        "stem": tested("abs", "abs", "negate", whole=True),
        "suspect": tested("cbrt", kind="unsupported", whole=True),
    }
    return replace(analysis_of(units, tests, [finding()]), **fields)


def passing(**fields):
    units = [
        unit("mod_000_full_model", ROOT, "Net", "success", graph("stem", *STEM)),
        unit("mod_001_stem", "stem", "Stem", "inherited_success"),
    ]
    tests = {"abs": tested("abs"), "negate": tested("negate")}
    tests["stem"] = tested("abs", "abs", "negate", whole=True)
    return replace(analysis_of(units, tests), **fields)


def model(analysis, name="Net", **fields):
    return ModelRun(name=name, analysis=analysis, work=Work(), **fields)


def run_of(*models, **fields):
    defaults = {
        "id": "20260210-130307-1a2b3c",
        "created": "2026-02-10T13:03:07.123456+00:00",
        "version": "0.1.0",
        "subject": "/models/model.py::load_model",
        "suite": len(models) > 1,
    }
    models = tuple(model(one) if isinstance(one, Analysis) else one for one in models)
    return Run(models=models, **defaults | fields)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write(folder, run):
    write_run(run, BLOBS.get, folder)
    return folder


HOSTILE = (
    "</script><img src=x onerror=alert(1)><!-- '\"`` \\| *b* [a](javascript:x) {{7*7}} $(id) &amp; #?=+%41"
    "\x1b[31m\x00\u202e\n```\n# heading"
)


def hostile():
    """A failing model with HOSTILE wherever a user or the toolchain can put text."""
    path = f"a{HOSTILE}"
    signature = Signature(input_shapes=(HOSTILE,), parameters={HOSTILE: HOSTILE, "__proto__": 1})
    root = unit(
        "mod_000_full_model", ROOT, HOSTILE, "failed", graph("root", ("cbrt", path)), log=blob(HOSTILE)
    )
    leaf = unit("mod_001_a", path, HOSTILE, "ir_export_failed", error=HOSTILE)
    bad = tested("cbrt", kind="unsupported", message=HOSTILE)
    found = finding(modules=(path,), message=HOSTILE, trace=HOSTILE, torch_op=HOSTILE, source=f"{HOSTILE}:1")
    analysis = analysis_of(
        [root, replace(leaf, signature=signature)],
        {"cbrt": replace(bad, program=replace(bad.program, attributes=HOSTILE)), "root": bad},
        [found],
        model_class=HOSTILE,
        hostname=HOSTILE,
        command=("ttchop", "build", HOSTILE),
        toolchain=Toolchain(
            front_end=HOSTILE, target=HOSTILE, arch=HOSTILE, plugin=HOSTILE, parts={HOSTILE: HOSTILE}
        ),
        options=Options(compile_options={HOSTILE: HOSTILE, "optimization_level": HOSTILE}),
        snippets={found.source: Snippet(1, (HOSTILE,))},
        seconds={HOSTILE: 1.0},
        notes=(HOSTILE,),
    )
    known = KnownOutcome(KnownFailure(ticket="javascript:alert(1)", message=HOSTILE), "differs")
    return model(analysis, HOSTILE, known=(known,))


def with_finding(found, verdict):
    """The failing model, in which `block.suspect` now reaches TTNN and ends with this verdict."""
    base = failing(findings=(found,))
    tests = dict(base.tests)
    for key, ops in [("cbrt", ["cbrt"]), ("suspect", ["cbrt"]), ("root", ["abs", "abs", "negate", "cbrt"])]:
        irs = {"ttir": blob(lowered("ttir", *ops)), "ttnn": blob(lowered("ttnn", *ops))}
        tests[key] = replace(tests[key], verdict=replace(verdict, **irs))
    return replace(base, tests=tests)


def ending_in(kind, message, stage="compiled", **fields):
    """The failing model, with a finding of any kind that a test can give. `fields` are its verdict's."""
    verdict = Verdict(stage=stage, kind=kind, message=message, **{"trace": message} | fields)
    facts = {name: getattr(verdict, name) for name in ("kind", "message", "trace", "stage", "numbers")}
    return with_finding(finding(id=f"{kind}-cbrt", **facts), verdict)


def mismatching(level="device", **fields):
    numbers = Comparison(level, passed=False, pcc=0.42, max_error=0.9, detail="PCC is below 0.99")
    return ending_in("mismatch", "PCC 0.42 is below 0.99", "ran", numbers=numbers, **fields)


def crashing():
    trace = "Signal: Segmentation fault (11)\n --- tt::runtime::submit()"
    return ending_in("crash", "the worker died of signal SIGSEGV", trace=trace)


def out_of_memory():
    message = "Out of Memory: Not enough space to allocate 68719476736 B DRAM buffer"
    return ending_in("out_of_memory", message, bytes_wanted=64 * 2**30, bytes_available=32 * 2**30)


def excused(name="Net"):
    """The failing model, with a ticket for its one failure."""
    known = KnownOutcome(KnownFailure(ticket="https://example.com/7"), "fails", ("unsupported-cbrt",))
    return model(failing(), name, known=(known,))
