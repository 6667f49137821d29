"""Editors come and go on one running kernel, whose actors are defined in a cell."""

import json

import pytest

from dap_client import Client, Refused, frame, line_of
from kernel_client import Kernel

CELL = """\
import os, runpy
from viceroy.actor import Actor, current_rank, endpoint, this_host

def scale(value):
    return value * 2  # scaling

class Trainer(Actor):
    @endpoint
    def step(self, times=1):
        rank = current_rank().rank
        numbers = list(range(5000))
        for count in range(1, times + 1):
            loss = rank + count  # first
            # No code here.
            loss = scale(loss)  # second
        return loss  # last

    @endpoint
    def fail(self, caught):
        try:
            raise ValueError("bad batch")
        except ValueError:
            if not caught:
                raise

    @endpoint
    def run_private_file(self):
        with open("private.py", "w") as file:
            file.write("secret = 1\\nbreakpoint()\\nsecret = 2\\n")
        runpy.run_path("private.py")

procs = this_host().spawn_procs({"hosts": 2, "gpus": 2})
trainers = procs.spawn("trainers", Trainer)
trainers.step.call().get()
"""
ADDRESS = "vscode-notebook-cell:/train.ipynb#W0"
FIRST, SECOND, LAST = (line_of(CELL, f"# {word}") for word in ("first", "second", "last"))


def name(rank):
    return f"trainers hosts={rank // 2},gpus={rank % 2} (rank {rank})"


@pytest.fixture(scope="module")
def kernel():
    with Kernel(setup=CELL) as kernel:
        yield kernel


@pytest.fixture(scope="module")
def editor(kernel):
    client = Client()
    client.request("initialize", adapterID="viceroy", supportsProgressReporting=True)
    client.request("attach", controller=kernel.pid)
    client.request("configurationDone")
    yield client
    client.close()


@pytest.fixture
def dap(editor, kernel):
    """The editor, with no breakpoint and nothing stopped."""
    yield editor
    break_at(editor)
    editor.request("setFunctionBreakpoints", breakpoints=[])
    editor.request("setExceptionBreakpoints", filters=[])
    editor.request("viceroy/configure", ranks="", stepping="group", maxThreads=8)
    editor.request("continue", threadId=1)
    kernel.run("trainers.step.call().get()")
    editor.forget()


def break_at(dap, *points):
    return dap.set_breakpoints(ADDRESS, *points, adapterData={"cell": CELL})


def start(kernel, call="step.call()", ranks="trainers"):
    return kernel.start(f"list({ranks}.{call}.get().values())")


def lines(dap, threads):
    return [dap.top(thread)["line"] for _, thread in sorted(threads.items())]


def states(dap, mesh="trainers"):
    [found] = [one for one in dap.request("viceroy/meshes")["meshes"] if one["name"] == mesh]
    return {group["label"]: (group["state"], group["detail"]) for group in found["groups"]}


def stop_one(dap, kernel, line=SECOND):
    break_at(dap, {"line": line, "condition": "@trainers 3"})
    cell = start(kernel)
    return dap.stops()[name(3)], cell


def test_actors_are_threads_named_by_their_coordinates(dap):
    assert list(dap.threads().values()) == ["controller", *map(name, range(4))]
    assert states(dap) == {"ranks 0-3": ("idle", "")}


def test_the_group_steps_together_and_a_rank_can_step_alone(dap, kernel):
    [point] = break_at(dap, FIRST)
    cell = start(kernel)
    threads = dap.stops(4)
    assert dap.events("stopped")[-1]["hitBreakpointIds"] == [point["id"]]
    assert dap.top(threads[name(0)])["source"]["path"] == ADDRESS

    dap.request("next", threadId=threads[name(2)])
    assert lines(dap, dap.stops(4)) == [SECOND] * 4
    focused = [stop for stop in dap.events("stopped")[-4:] if not stop["preserveFocusHint"]]
    assert [stop["threadId"] for stop in focused] == [threads[name(2)]]

    dap.request("viceroy/configure", stepping="rank")
    dap.request("stepIn", threadId=threads[name(1)])
    assert list(dap.stops()) == [name(1)]
    assert lines(dap, threads) == [SECOND, line_of(CELL, "# scaling"), SECOND, SECOND]
    assert list(states(dap)) == ["rank 1", "ranks 0,2,3"]
    dap.request("stepOut", threadId=threads[name(1)])
    assert dap.top(dap.stops()[name(1)])["name"].endswith("step")

    for thread in threads.values():
        dap.request("continue", threadId=thread)
    assert kernel.finish(cell).result == "[2, 4, 6, 8]"


def test_conditions_hit_counts_and_ranks_combine(dap, kernel):
    point = {"line": FIRST, "condition": "@hosts=1 if rank % 2", "hitCondition": "3"}
    break_at(dap, point)
    cell = start(kernel, "step.call(5)")
    thread = dap.stops()[name(3)]
    assert dap.evaluate(thread, "count") == "3"
    dap.request("continue", threadId=thread)
    assert kernel.finish(cell).result == "[10, 12, 14, 16]"


def test_resending_a_list_keeps_the_count_of_hits(dap, kernel):
    counted = {"line": FIRST, "condition": "@0", "hitCondition": "2"}
    [before] = break_at(dap, counted)
    kernel.finish(start(kernel))
    after, _ = break_at(dap, counted, {"line": LAST, "condition": "False"})
    assert after["id"] == before["id"]
    start(kernel)
    assert list(dap.stops()) == [name(0)]


def test_chosen_ranks_limit_breakpoints_that_were_set_before(dap, kernel):
    break_at(dap, FIRST)
    assert dap.request("viceroy/configure", ranks="trainers 2")["ranks"] == "trainers 2"
    cell = start(kernel)
    dap.request("continue", threadId=dap.stops()[name(2)])
    assert kernel.finish(cell).result == "[2, 4, 6, 8]"

    break_at(dap, line_of(CELL, "# scaling"))
    kernel.start("scale(2)")
    assert list(dap.stops()) == ["controller"]


def test_a_function_breakpoint(dap, kernel):
    points = [{"name": "Trainer.step", "condition": "@1 if times == 7"}]
    dap.request("setFunctionBreakpoints", breakpoints=points)
    kernel.finish(start(kernel))
    start(kernel, "step.call(7)")
    thread = dap.event("stopped", reason="function breakpoint")["threadId"]
    assert dap.threads()[thread] == name(1)


def test_a_log_message_names_its_rank_and_does_not_stop(dap, kernel):
    break_at(dap, {"line": LAST, "logMessage": "loss is {loss}", "condition": "@2"})
    assert kernel.finish(start(kernel)).result == "[2, 4, 6, 8]"
    dap.wait_for_output("[trainers rank 2] loss is 6\n")


@pytest.mark.parametrize(("kind", "caught"), [("uncaught", False), ("raised", True)])
def test_exception_breakpoints(dap, kernel, kind, caught):
    options = [{"filterId": kind, "condition": "@trainers 1"}]
    dap.request("setExceptionBreakpoints", filters=[], filterOptions=options)
    cell = start(kernel, f"fail.call({caught})", "trainers.slice(hosts=0, gpus=1)")
    thread = dap.event("stopped", reason="exception")["threadId"]
    info = dap.request("exceptionInfo", threadId=thread)
    assert (info["exceptionId"], info["description"]) == ("ValueError", "bad batch")
    assert info["breakMode"] == ("always" if caught else "unhandled")
    assert dap.threads()[thread] == name(1)
    assert dap.evaluate(thread, "caught") == str(caught)
    dap.request("continue", threadId=thread)
    assert (kernel.finish(cell).error is None) == caught


def test_bad_breakpoints_are_moved_or_refused_one_by_one(dap):
    moved, *refused = break_at(
        dap,
        SECOND - 1,
        10_000,
        {"line": FIRST, "condition": "rank =="},
        {"line": FIRST, "condition": "@trainers 9"},
        {"line": FIRST, "condition": "@1:2:3:4"},
        {"line": FIRST, "hitCondition": "often"},
    )
    assert (moved["verified"], moved["line"]) == (True, SECOND)
    assert [point["reason"] for point in refused] == ["failed"] * 5
    assert all(point["message"] for point in refused)


def test_variables_come_in_pages(dap, kernel):
    thread, _ = stop_one(dap, kernel)
    numbers = dap.variables(dap.locals(thread))["numbers"]
    assert numbers["indexedVariables"] == 5000
    assert len(numbers["value"]) < 1000
    page = dap.variables(numbers["variablesReference"], filter="indexed", start=4000, count=3)
    assert [variable["value"] for variable in page.values()] == ["4000", "4001", "4002"]

    changed = dap.request(
        "setVariable", variablesReference=numbers["variablesReference"], name=[*page][1], value="-1"
    )
    assert changed["value"] == "-1"
    assert dap.evaluate(thread, [*page.values()][1]["evaluateName"]) == "-1"


def test_the_console_prints_completes_and_reports_errors(dap, kernel):
    thread, cell = stop_one(dap, kernel)
    dap.evaluate(thread, "print('rank', rank); loss = 50", "repl")
    assert "rank 3\n" in dap.output()
    with pytest.raises(Refused, match="NameError"):
        dap.evaluate(thread, "absent")
    where = {"frameId": dap.top(thread)["id"], "column": 16}
    targets = dap.request("completions", text="'😀', numbers.ap + 1", **where)["targets"]
    assert any(target["label"].endswith("append") for target in targets)
    dap.request("continue", threadId=thread)
    assert kernel.finish(cell).result == "[2, 4, 6, 100]"


def test_a_completion_replaces_a_word_counted_as_editors_count(dap, kernel):
    thread, _ = stop_one(dap, kernel)
    dap.evaluate(thread, "𠀀_size = 1", "repl")  # One letter, and two UTF-16 units.
    where = {"frameId": dap.top(thread)["id"], "column": 9}
    targets = dap.request("completions", text="1 + 𠀀_s", **where)["targets"]
    assert targets == [{"label": "𠀀_size", "start": 5, "length": 4}]


def test_breakpoints_can_be_given_as_bare_lines(dap, kernel):
    source = {"path": ADDRESS, "adapterData": {"cell": CELL}}
    both = dap.request("setBreakpoints", source=source, breakpoints=[], lines=[FIRST])
    assert both["breakpoints"] == []
    [point] = dap.request("setBreakpoints", source=source, lines=[LAST])["breakpoints"]
    assert (point["verified"], point["line"]) == (True, LAST)
    start(kernel)
    assert lines(dap, dap.stops(4)) == [LAST] * 4


def test_modules_come_in_pages(dap):
    whole = dap.request("modules")
    assert len(whole["modules"]) == whole["totalModules"] > 5
    page = dap.request("modules", startModule=2, moduleCount=3)
    assert page["modules"] == whole["modules"][2:5]
    rest = dap.request("modules", startModule=2)
    assert len(rest["modules"]) == rest["totalModules"] - 2


def test_an_expression_for_the_whole_group_puts_the_odd_rank_first(dap, kernel):
    break_at(dap, SECOND)
    start(kernel)
    thread = dap.stops(4)[name(0)]
    assert dap.evaluate(thread, "@all rank == 2", "repl") == "rank 2: True\nranks 0,1,3: False"


def test_an_expression_that_hangs_can_be_cancelled(dap, kernel):
    thread, _ = stop_one(dap, kernel)
    hanging = dap.send("evaluate", expression="while True: pass", frameId=dap.top(thread)["id"])
    progress = dap.event("progressStart", progressId=str(hanging))
    dap.request("cancel", progressId=progress["progressId"])
    with pytest.raises(Refused, match="^cancelled$"):
        dap.response(hanging)
    dap.event("progressEnd", progressId=str(hanging))
    assert dap.evaluate(thread, "rank") == "3"


def test_references_end_with_their_stop(dap, kernel):
    thread, _ = stop_one(dap, kernel, FIRST)
    old_frame, old_locals = dap.top(thread)["id"], dap.locals(thread)
    dap.request("next", threadId=thread)
    dap.stops()
    with pytest.raises(Refused, match="has run since"):
        dap.request("scopes", frameId=old_frame)
    with pytest.raises(Refused, match="has run since"):
        dap.variables(old_locals)


@pytest.mark.parametrize(
    ("command", "arguments", "complaint"),
    [
        ("goto", {}, "not supported"),
        ("stepBack", {"threadId": 1}, "only a replayed trace"),
        ("stackTrace", {}, '"threadId" must be'),
        ("stackTrace", {"threadId": 1}, "not stopped"),
        ("next", {"threadId": -4}, "no thread -4"),
        ("pause", {"threadId": 99_999}, "no thread 99999"),
        ("variables", {"variablesReference": 1.5}, "must be a 32-bit integer"),
        ("evaluate", {"expression": "1"}, "nothing is stopped"),
        ("source", {"sourceReference": 77}, "no known"),
        ("setBreakpoints", {"source": {"path": "a.py"}, "breakpoints": [3]}, "expected an object"),
        ("setExceptionBreakpoints", {"filters": [1]}, "must be a string"),
        ("viceroy/configure", {"stepping": "all"}, '"stepping" must be'),
        ("launch", {"module": "json"}, "already has its program"),
    ],
)
def test_a_bad_request_is_refused_with_the_reason(editor, command, arguments, complaint):
    request = {"seq": 9000, "type": "request", "command": command, "arguments": arguments}
    editor.write(frame(json.dumps(request).encode()))
    with pytest.raises(Refused, match=complaint):
        editor.response(9000)


def test_source_is_served_for_a_cell_that_the_editor_does_not_have(dap, kernel):
    text = "def own():\n    breakpoint()\n    return 1\nown()"
    cell = kernel.start(text)
    thread = dap.stops()["controller"]
    source = dap.top(thread)["source"]
    assert source["name"].startswith("Cell In[")
    served = dap.request("source", sourceReference=source["sourceReference"])
    assert served["content"].strip() == text
    dap.request("continue", threadId=thread)
    assert kernel.finish(cell).result == "1"


def test_source_is_served_for_a_file_that_only_a_rank_can_read(dap, kernel, tmp_path):
    kernel.run(
        f"apart = this_host().spawn_procs({{'gpus': 1}}, bootstrap=lambda: os.chdir('{tmp_path}'))"
    )
    cell = start(kernel, "run_private_file.call()", "apart.spawn('apart', Trainer)")
    [thread] = dap.stops().values()
    source = dap.top(thread)["source"]
    served = dap.request("source", source=source, sourceReference=source["sourceReference"])
    assert served["content"].startswith("secret = 1\n")
    dap.request("continue", threadId=thread)
    kernel.finish(cell)
    kernel.run("apart.stop().get()")
    dap.event("thread", reason="exited", threadId=thread)


def test_a_large_mesh_is_folded_and_pauses_as_one(dap, kernel):
    dap.request("viceroy/configure", maxThreads=2)
    [whole] = [thread for thread, text in dap.threads().items() if text == "trainers ranks 0-3"]
    dap.request("pause", threadId=whole)
    dap.crowd(4)
    assert len(dap.threads()) == 3
    assert states(dap) == {"ranks 0-3": ("paused", "between calls")}


def test_pause_stops_the_ranks_and_passes_over_an_idle_controller(dap):
    dap.request("pause", threadId=1)
    threads = dap.stops(4)
    assert sorted(threads) == [*map(name, range(4))]
    source = dap.top(threads[name(0)])["source"]
    served = dap.request("source", source=source, sourceReference=source["sourceReference"])
    assert "between calls" in served["content"]


def test_an_expression_for_all_says_where_the_other_ranks_were(dap, kernel):
    break_at(dap, SECOND)
    cell = start(kernel, ranks="trainers.slice(hosts=1, gpus=1)")
    thread = dap.stops()[name(3)]
    scopes = dap.request("scopes", frameId=dap.top(thread)["id"])["scopes"]
    assert scopes[0]["name"] == "Locals of trainers rank 3"
    assert dap.evaluate(thread, "@all loss", "repl").split("\n") == [
        "rank 3: 1",
        "ranks 0-2: NameError: name 'loss' is not defined  (between calls)",
    ]
    dap.request("continue", threadId=thread)
    assert kernel.finish(cell).result == "[2]"


def test_the_editor_is_told_when_a_stopped_rank_dies(dap, kernel):
    kernel.run("doomed = this_host().spawn_procs({'gpus': 2}).spawn('doomed', Trainer)")
    break_at(dap, {"line": FIRST, "condition": "@doomed 1"})
    cell = start(kernel, ranks="doomed")
    thread = dap.stops()["doomed gpus=1"]
    with pytest.raises(Refused, match="ended"):
        dap.evaluate(thread, "import os; os.kill(os.getpid(), 9)")
    dap.wait_for_output("[doomed rank 1] ended while stopped")
    dap.event("thread", reason="exited", threadId=thread)
    assert states(dap, "doomed")["rank 1"][0] == "dead"
    assert kernel.finish(cell).error


def test_ranks_stay_attachable_if_an_editor_vanishes_and_resume_if_it_detaches(dap, kernel):
    lost, next_one = Client(), Client()
    try:
        lost.begin("attach", controller=kernel.pid)
        lost.request("configurationDone")
        _, cell = stop_one(lost, kernel, FIRST)
        [other] = dap.request("viceroy/meshes")["otherBreakpoints"]
        assert (other["mesh"], other["ranks"]) == ("trainers", "3")
        lost.process.kill()

        next_one.begin("attach", controller=kernel.pid)
        next_one.request("configurationDone")
        next_one.request("next", threadId=next_one.stops()[name(3)])
        assert lines(next_one, next_one.stops()) == [SECOND]
        next_one.request("disconnect")
        assert kernel.finish(cell).result == "[2, 4, 6, 8]"
    finally:
        lost.close()
        next_one.close()
