"""What the dashboard is given to draw, from constructed evidence."""

import json
import os

import pytest

import constructed_run
from viceroy import ui
from viceroy.diagnosis import Finding
from viceroy.history import load
from viceroy.ui import _collectives, _snapshot, _sources
from viceroy.ui._backend import Backend
from viceroy.ui._jobs import open_job

STATE, NAME = 11, 13  # Fields of a ledger's entry.


def rows(saved):
    (table,) = _collectives.tables(saved["evidence"]["procs"])
    return [(row["ranks"], row["cells"]) for row in table["rows"]]


def entries(saved, rank):
    return saved["evidence"]["procs"][rank]["now"]["ledger"]["collectives"]


@pytest.mark.parametrize("missing", [0, 1])
def test_the_finding_has_its_line_and_its_ranks_their_states(tmp_path, missing):
    run = constructed_run.write(tmp_path / "run", constructed_run.summary(3, missing))
    snapshot = Backend(open_job(run)).answer({"method": "snapshot"})["value"]
    first = snapshot["findings"][0]
    assert (first["ranks"], first["at"]) == ([missing], {"file": "/home/ada/job.py", "line": 13})
    assert snapshot["sources"]["/home/ada/job.py"]["lines"]["13"] == "time.sleep(600)"
    expected = ["hung" if rank == missing else "waiting" for rank in range(3)]
    assert snapshot["meshes"][0]["states"] == expected


def test_a_missing_rank_is_a_gap_and_a_straggler_is_late():
    assert rows(constructed_run.summary(3, missing=0, late=2, collectives=3)) == [
        ([0], "..M"),
        ([1], "..W"),
        ([2], "LLW"),
    ]


def test_equal_rows_of_many_ranks_are_folded_with_the_odd_ones_first():
    rest = [rank for rank in range(40) if rank not in (7, 30)]
    saved = constructed_run.summary(40, missing=30, late=7, collectives=2)
    assert rows(saved) == [([30], ".M"), ([7], "LW"), (rest, ".W")]


def test_a_host_whose_clock_is_wrong_is_not_late():
    saved = constructed_run.summary(3, missing=None, collectives=3)
    saved["evidence"]["procs"][1]["now"]["now"] += 5
    for entry in entries(saved, 1):
        entry[1:3] = entry[1] + 5, entry[2] and entry[2] + 5
    assert {cells for _, cells in rows(saved)} == {"..W"}


def test_no_rank_is_missing_from_a_collective_that_has_just_begun_or_left_its_ring():
    saved = constructed_run.summary(2, missing=1, collectives=3)
    entries(saved, 0)[-1][1] = saved["evidence"]["procs"][0]["now"]["now"] - 0.01
    del entries(saved, 0)[0]
    assert rows(saved) == [([0], "?.W"), ([1], "..?")]


def test_another_operation_and_a_failure_stand_out():
    saved = constructed_run.summary(3, missing=None, collectives=2)
    entries(saved, 0)[-1][NAME] = "broadcast"
    entries(saved, 1)[-1][STATE] = 3
    assert [cells for _, cells in rows(saved)] == [".D", ".F", ".W"]


def test_a_file_is_shown_only_as_the_job_ran_it(tmp_path):
    file = tmp_path / "train.py"
    file.write_text("first = 1\nsecond = 2\n")
    written = os.path.getmtime(file)

    def lines(source, started):
        frame = {"file": str(file), "line": 2, "place": "train.py:2", "source": source}
        return _sources.excerpts([frame], {}, started)[str(file)]["lines"]

    assert lines("second = *", written + 1) == {"1": "first = 1", "2": "second = 2"}
    assert lines("second = 2", written - 1) == {"2": "second = 2"}
    assert lines("other = 3", written + 1) == {"2": "other = 3"}
    assert lines("", written + 1) == {}


def test_a_report_has_no_secret_that_only_another_line_shows_to_be_one(tmp_path):
    secret = "q8Zr27xLw0Pd94Kd"
    printed = {0: [f"using {secret}"], 1: [f"api_key={secret}"]}
    run = constructed_run.write(tmp_path / "run", constructed_run.summary(2, 1), printed.get)
    page = ui.report(tmp_path / "report.html", run).read_text()
    assert secret not in page and f"using {'*' * len(secret)}" in page


def test_the_released_history_can_be_drawn():
    for run in sorted(constructed_run.SAMPLE.parent.glob("format*")):
        answer = Backend(open_job(run)).answer({"method": "snapshot"})
        assert json.loads(json.dumps(answer, allow_nan=False))["value"]["findings"], answer


def test_the_logs_have_the_last_lines_of_every_rank(tmp_path):
    printed = lambda rank: [f"step {step} on {rank}" for step in range(90)]  # noqa: E731
    saved = constructed_run.summary(3, missing=1)
    run = load(constructed_run.write(tmp_path / "run", saved, printed))
    expected = [f"step {step} on {rank}" for rank in range(3) for step in (88, 89)]
    assert [line.text for line in run.logs(tail=6).lines] == expected


def test_a_rank_that_has_raised_is_shown_at_that_line_and_not_at_its_peers():
    places = {f"job.py:{line}": {"file": "job.py", "line": line} for line in (9, 17)}
    message = "Rank 0 has not entered all_reduce #3 at job.py:17 (`reduce()`). "
    for more, line in (("", 17), ("It raised ValueError: no, at job.py:9 (`check()`).", 9)):
        found = Finding("missing_from_collective", [0], message + more, "ranks", [1], [])
        assert _snapshot._place_of(found, [], places, {})["line"] == line
