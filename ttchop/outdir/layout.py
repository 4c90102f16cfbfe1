"""Names the files of an output folder. The names come from records, which are not trusted."""

import re

from ttchop.records.run import Finding, Run, UniqueModule
from ttchop_cache import digest

# No name starts with a dot: CI systems leave hidden files out of their artifacts.
RUN_FILE = "run.json"
MANIFEST_FILE = "ttchop_manifest.json"
MODULES_FILE = "unique_modules.json"
SUMMARY_FILE = "summary.md"
PAGE_FILE = "analysis_report.html"
INDEX_FILE = "index.html"
PACK_FILE = "blobs.zip"
# In the folder of a reproducer.
ISSUE_FILE = "issue.md"
WORKAROUND_FILE = "workaround.py"

_SAFE = re.compile(r"\w[\w.+-]{0,119}", re.ASCII)


def safe_name(name: str) -> str:
    """Returns `name` if it is one harmless path segment, else a similar one that no other name gets."""
    return name if _SAFE.fullmatch(name) else _escaped_name(name, name)


def _escaped_name(name: str, identity: str) -> str:
    """Returns the harmless characters of `name`, followed by a digest of `identity` to keep it unique."""
    stem = re.sub(r"[^\w+-]+", "_", name, flags=re.ASCII).lstrip("+-")[:60] or "_"
    return f"{stem}-{digest(identity.encode())[:8]}"


def unit_folder(unit: UniqueModule) -> str:
    return f"module_irs/{safe_name(unit.id)}"


def unit_file(unit: UniqueModule, suffix: str) -> str:
    return f"{unit_folder(unit)}/{safe_name(unit.id)}_{suffix}"


def ir_file(unit: UniqueModule, stage: str, graph: int) -> str:
    return f"{unit_folder(unit)}/irs/{stage}_{safe_name(unit.id)}_g{graph}.mlir"


def repro_folder(finding: Finding) -> str:
    """Returns the folder of a finding's reproducer, relative to its model's folder."""
    return f"repro/{safe_name(finding.id)}"


def model_folders(run: Run) -> list[str]:
    """Returns each model's folder within the output folder: "" for a lone model, its name in a suite."""
    if not run.suite and len(run.models) == 1:
        return [""]
    taken = {RUN_FILE, MANIFEST_FILE, SUMMARY_FILE, INDEX_FILE}
    folders = []
    for number, model in enumerate(run.models):
        folder = safe_name(model.name)
        if folder.lower() in taken:  # the folder may travel to a disk that ignores case
            folder = _escaped_name(model.name, f"{number} {model.name}")
        taken.add(folder.lower())
        folders.append(folder)
    return folders
