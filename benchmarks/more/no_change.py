"""A build with no change, against `import torch` and with a full store."""

import random
import statistics
import sys
from collections import defaultdict

from benchmarks.subject import BenchmarkError, Subject, timed
from benchmarks.table import Samples
from ttchop_cache import Store, key_of

STORED_RESULTS = 100_000


def measure_no_change(subject: Subject, rounds: int) -> Samples:
    """Returns the samples of each row."""
    twin = Subject(subject.folder / "twin", subject.file.read_text(), "torch-xla")
    subject.cold("compile")
    twin.cold("compile")
    with Store(twin.store) as store:
        for number in range(STORED_RESULTS):
            store.put("verdict", key_of({"filler": str(number)}), random.randbytes(200))
    found = defaultdict(list)
    for _ in range(rounds):
        importing = timed([sys.executable, "-c", "import torch"], subject.folder).seconds
        found["No change, s"].append(unchanged := _no_change(subject))
        found["No change ÷ `import torch`"].append(unchanged / importing)
        found["No change, 100,000 results stored ÷ none"].append(_no_change(twin) / unchanged)
    return found


def _no_change(subject: Subject) -> float:
    builds = [subject.build("compile") for _ in range(7)]
    for done in builds:
        if done.result["work"]["captured"]:
            raise BenchmarkError(f"a build with no change loaded the model: {done.result['explain']}")
    return statistics.median(done.seconds for done in builds)
