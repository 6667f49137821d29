"""Actors in the kernel: faults, tracebacks, and running cells again."""

import psutil
import pytest

from kernel_client import TIMEOUT, Kernel

GREETER = """
class Greeter(Actor):
    @endpoint
    def greet(self):
        return {greeting}

    @endpoint
    def run(self, function):
        return function()
"""
SPAWN = """
procs = this_host().spawn_procs({"gpus": 2})
greeters = procs.spawn("greeters", Greeter)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(folder):
    setup = [
        "import os\nfrom monarch.actor import *",
        GREETER.format(greeting="'hello'"),
        "kept = this_host().spawn_procs(name='kept').spawn('bystander', Greeter)",
    ]
    with Kernel(cwd=folder, setup="\n".join(setup)) as kernel:
        yield kernel


def process_of(kernel, mesh):
    return psutil.Process(int(kernel.run(f"{mesh}.run.call(os.getpid).get().get(0)").result))


def ends(process):
    return psutil.wait_procs([process], TIMEOUT)[0] == [process]


def test_a_remote_traceback_shows_the_cell(kernel):
    defined = kernel.run("def divide():\n    ratio = 1 / 0  # as typed\n    return ratio")
    text = kernel.execute("kept.run.call_one(divide).get()").traceback
    assert f"Cell In[{defined.reply['execution_count']}]" in text
    assert "ratio = 1 / 0  # as typed" in text


@pytest.mark.parametrize(
    ("function", "cause"), [("lambda: {}['boom']", "KeyError: 'boom'"), ("os.abort", "SIGABRT")]
)
def test_a_fault_is_shown_and_all_else_lives_on(kernel, function, cause):
    kernel.run("doomed = this_host().spawn_procs({'gpus': 2}).spawn('doomed', Greeter)")
    cell = kernel.run(f"doomed.slice(gpus=1).run.broadcast({function})")
    kernel.wait_until(lambda: cause in cell.stderr)
    assert "doomed has failed on rank 1" in cell.stderr
    alive = "kept.greet.call_one().get(), doomed.slice(gpus=0).greet.call_one().get()"
    assert kernel.run(alive).result == "('hello', 'hello')"


def test_a_redefined_class_reaches_new_actors_on_old_procs(kernel):
    kernel.run(GREETER.format(greeting="'old'") + SPAWN + "old = greeters")
    kernel.run(GREETER.format(greeting="'new'") + "greeters = procs.spawn('greeters', Greeter)")
    both = "greeters.greet.call().get().values(), old.greet.call().get().values()"
    assert kernel.run(both).result == "(['new', 'new'], ['old', 'old'])"
    kernel.run("procs.stop().get(); del old")


def test_running_a_cell_again_stops_what_it_spawned_before(kernel):
    kernel.run(SPAWN)
    for _ in range(2):
        before = process_of(kernel, "greeters")
        kernel.run(SPAWN)
        assert ends(before)
    assert kernel.run("len(greeters.greet.call().get())").result == "2"


def test_even_after_it_has_raised_and_been_shown(kernel):
    kernel.run(SPAWN)
    before = process_of(kernel, "greeters")
    assert kernel.execute("greeters.run.call(lambda: 1 / 0).get()").error
    kernel.run("greeters")
    kernel.run("procs")
    kernel.run(SPAWN)
    assert ends(before)


def test_a_mesh_that_is_still_wanted_is_not_stopped(kernel):
    kernel.run(SPAWN + "part = greeters.slice(gpus=0).greet")
    kernel.run(SPAWN + "kept.run.call_one(lambda m=greeters: setattr(os, 'sent', m)).get()")
    kernel.run(SPAWN)
    unwanted = process_of(kernel, "greeters")
    kernel.run(SPAWN)
    assert ends(unwanted)
    kernel.run("part.call_one().get()")
    kernel.run("kept.run.call_one(lambda: os.sent.greet.call().get()).get()")


def test_a_mesh_of_another_cell_that_works_unreferenced_is_not_stopped(kernel):
    kernel.run("""
port, receiver = Channel.open()
def serve():
    inner, requests = Channel.open()
    port.send(inner)
    port.send(requests.recv().get())
this_host().spawn_procs().spawn("server", Greeter).run.broadcast(serve)
server = receiver.recv().get()
""")
    kernel.run(SPAWN)
    unwanted = process_of(kernel, "greeters")
    kernel.run(SPAWN)
    assert ends(unwanted)
    assert kernel.run("server.send(7); receiver.recv().get()").result == "7"


def test_an_edited_module_reaches_new_actors(kernel, folder):
    (folder / "inner.py").write_text("RATE = 1")
    (folder / "outer.py").write_text(
        "from monarch.actor import *\nfrom inner import RATE\n"
        "class Model(Actor):\n    @endpoint\n    def rate(self): return RATE"
    )
    rate = "{}.spawn('model', outer.Model).rate.call_one().get()"
    kernel.run("import outer; one = this_host().spawn_procs(name='one')")
    assert kernel.run(rate.format("one")).result == "1"
    for value in "23":  # Of the same size, and within a second.
        (folder / "inner.py").write_text(f"RATE = {value}")
        assert kernel.run(rate.format("one")).result == value
    assert kernel.run(rate.format("this_host().spawn_procs(name='two')")).result == "3"


def test_an_endpoint_added_to_a_module_can_be_called_after_a_reload(kernel, folder):
    source = "from monarch.actor import *\nclass Model(Actor):\n @endpoint\n def {}(self): return 1"
    (folder / "grown.py").write_text(source.format("first"))
    kernel.run("import grown; one = this_host().spawn_procs(name='one')")
    kernel.run("one.spawn('model', grown.Model).first.call_one().get()")
    (folder / "grown.py").write_text(source.format("second"))
    kernel.run("import importlib; importlib.reload(grown)")
    assert kernel.run("one.spawn('model', grown.Model).second.call_one().get()").result == "1"
