"""torch.compile and activation checkpointing do under Viceroy just what they do without it."""

import json
import sys

from daemons import TIMEOUT
from watched_job import WATCH

ALONE = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def test_there_is_no_further_graph_break_or_compilation(jobs):
    command, printed = [sys.executable, "compiled.py"], []
    for job in [jobs.start(*watch, *command, env=ALONE) for watch in ([], WATCH)]:
        output = job.communicate(timeout=3 * TIMEOUT)[0]
        assert job.returncode == 0, job.errors()
        assert "viceroy:" not in job.errors()
        printed.append(list(map(json.loads, output.splitlines())))
    alone, watched = printed
    assert len(alone) == 6 and all(case["graphs"] for case in alone)
    assert watched[:-2] == alone[:-2]
    # These call what breaks the graph anyway, and Viceroy's hook takes that break's place.
    for theirs, ours in zip(alone[-2:], watched[-2:], strict=True):
        assert (ours["graphs"], ours["loss"]) == (theirs["graphs"], theirs["loss"])
        assert ours["frames"] <= theirs["frames"]
        assert sum(n for _, n in ours["breaks"]) <= sum(n for _, n in theirs["breaks"])
