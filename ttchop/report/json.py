"""Builds the JSON object that `build --json` prints. Its fields are a contract: add, never change."""

from typing import Any

import msgspec

from ttchop.outdir.layout import WORKAROUND_FILE, model_folders, repro_folder
from ttchop.records.depths import weakest
from ttchop.records.machines import chips_of
from ttchop.records.run import Analysis, Finding, ModelRun, Run, Work, WorkaroundSearch
from ttchop.records.sharding import Sharding
from ttchop.report import undecided
from ttchop.report.advice import Advice, advice_on
from ttchop.report.workarounds import all_verified
from ttchop.runs.memory import model_memory
from ttchop.runs.placement import placement

JSON_FORMAT = 1


def finding_json(finding: Finding, prefix: str = "") -> dict[str, Any]:
    """Returns a finding's object. `prefix` is the model's sub-folder in a suite's output, and else ""."""
    folder = f"{prefix.rstrip('/')}/" if prefix else ""
    return {
        "id": finding.id,
        "kind": finding.kind,
        "fails": finding.fails,
        "op": finding.op,
        "torch_op": finding.torch_op,
        "modules": list(finding.modules),
        "source": finding.source,
        "message": finding.message,
        "shardings": [one.text for one in finding.shardings],
        "stage": finding.stage,
        "backward": finding.backward,
        "repro": folder + repro_folder(finding),
    }


def run_json(run: Run) -> dict[str, Any]:
    """Returns a run's object. In a suite, `models` holds each model's own, and the top level merges them."""
    if not run.suite:
        return _model_json(run, run.models[0], "")
    parts = zip(run.models, model_folders(run), strict=True)
    models = {model.name: _model_json(run, model, folder) for model, folder in parts}
    work = {name: sum(getattr(model.work, name) for model in run.models) for name in Work.__struct_fields__}
    return {
        "format": JSON_FORMAT,
        "run": run.id,
        "passed": run.passed,
        "undecided": _suite_undecided(models) if run.undecided else None,
        "evidence": run.evidence,
        "complete": all(own["complete"] for own in models.values()),
        "work": work | {"captured": bool(work["captured"])},
        "modules": {
            qualified(name, path): status
            for name, own in models.items()
            for path, status in own["modules"].items()
        },
        "findings": [found | {"model": name} for name, own in models.items() for found in own["findings"]],
        "untested": [one | {"model": name} for name, own in models.items() for one in own["untested"]],
        "graph_breaks": [
            one | {"model": name} for name, own in models.items() for one in own["graph_breaks"]
        ],
        "collectives": [one | {"model": name} for name, own in models.items() for one in own["collectives"]],
        "known": [known | {"model": name} for name, own in models.items() for known in own["known"]],
        "models": models,
    }


def qualified(model: str, path: str) -> str:
    """Returns a module's path within a suite."""
    return f"{model}/{path}"


def _undecided_json(model: ModelRun) -> dict[str, Any]:
    return {
        "required": model.analysis.required if model.analysis else model.required,
        "reasons": undecided.reasons(model),
        "next": undecided.next_steps(model),
    }


def _suite_undecided(models: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Merges the models' own objects. Each line begins with its model's name."""
    own = {name: model["undecided"] for name, model in models.items() if model["undecided"]}
    lines = {
        field: [f"{name}: {line}" for name, one in own.items() for line in one[field]]
        for field in ("reasons", "next")
    }
    return {"required": weakest([one["required"] for one in own.values()])} | lines


def _memory_json(analysis: Analysis) -> dict[str, Any] | None:
    found = model_memory(analysis)
    if found is None:
        return None
    totals = msgspec.structs.asdict(found.memory)
    del totals["arguments"], totals["results"], totals["earlier_bytes"]
    return totals | {
        "cache_bytes": found.use and found.use.cache_bytes,
        "activations_bytes": found.use and found.use.activations_bytes,
        "module": found.module,
        "whole": found.whole,
        "modules": {path: msgspec.structs.asdict(use) for path, use in analysis.memory_use.items()},
    }


def _machine_json(analysis: Analysis) -> dict[str, Any] | None:
    if not (name := analysis.options.machine):
        return None
    return {"name": name, "chips": chips_of(name), "mesh": list(placement(analysis).mesh)}


def _sharding_json(sharding: Sharding) -> dict[str, Any]:
    replicated = [msgspec.structs.asdict(one) for one in sharding.replicated]
    return {"axes": list(sharding.axes), "source": sharding.source, "replicated": replicated}


def _findings_json(analysis: Analysis, tickets: dict[str, str], prefix: str) -> list[dict[str, Any]]:
    listed = []
    for finding in analysis.findings:
        fields = finding_json(finding, prefix)
        advice = _advice_json(advice_on(finding, analysis, tickets), fields["repro"])
        test = analysis.first_test(finding)
        fields["runtime"] = "ttnn" if test and test.verdict.wheel else None
        listed.append(
            fields | {"ticket": tickets.get(finding.id), "behind": list(finding.behind), "advice": advice}
        )
    return listed


def _advice_json(advice: Advice, repro: str) -> dict[str, Any]:
    workaround = None
    if found := advice.workaround:
        workaround = {
            "summary": found.summary,
            "file": f"{repro}/{WORKAROUND_FILE}",
            "verified": found.verified,
        }
    return {"text": advice.text, "owner": advice.owner, "workaround": workaround}


def _search_json(search: WorkaroundSearch) -> dict[str, Any]:
    return {
        "complete": not search.stopped,
        "passed": search.evidence is not None,
        "verified": all_verified(search),
        "evidence": search.evidence,
        "failures_left": search.failures_left,
    }


def _model_json(run: Run, model: ModelRun, prefix: str) -> dict[str, Any]:
    analysis = model.analysis
    return {
        "format": JSON_FORMAT,
        "run": run.id,
        "passed": model.passed,
        "undecided": _undecided_json(model) if model.undecided else None,
        "evidence": analysis.evidence if analysis else None,
        "complete": analysis is not None and analysis.finished,
        "unfinished": msgspec.to_builtins(analysis.unfinished) if analysis else None,
        "memory": _memory_json(analysis) if analysis else None,
        "machine": _machine_json(analysis) if analysis else None,
        "sharding": _sharding_json(analysis.sharding) if analysis and analysis.sharding else None,
        "collectives": [msgspec.structs.asdict(one) for one in (analysis.collectives if analysis else ())],
        "error": model.error,
        "work": msgspec.structs.asdict(model.work),
        "seconds": model.seconds,
        "toolchain": msgspec.to_builtins(analysis.toolchain) if analysis else None,
        "modules": {module.path: module.status for module in analysis.modules} if analysis else {},
        "findings": _findings_json(analysis.with_hidden(), model.tickets, prefix) if analysis else [],
        "workarounds": _search_json(analysis.workarounds) if analysis and analysis.workarounds else None,
        "untested": [msgspec.structs.asdict(one) for one in (analysis.missed if analysis else ())],
        "graph_breaks": [msgspec.structs.asdict(one) for one in (analysis.graph_breaks if analysis else ())],
        "known": [
            msgspec.structs.asdict(known.entry)
            | {"state": known.state, "findings": list(known.findings), "note": known.note}
            for known in model.known
        ],
        "notes": list(analysis.notes) if analysis else [],
    }
