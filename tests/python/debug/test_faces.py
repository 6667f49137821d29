import json
import subprocess
import sys
import textwrap

import pytest

from daemons import until
from kernel_client import Kernel

CELL = """\
from viceroy.actor import Actor, current_rank, endpoint, this_host
class Trainer(Actor):
    @endpoint
    def step(self, divisor=1):
        rank = current_rank().rank
        share = 10 // (divisor or rank)
        return share
mesh = procs.spawn("trainers", Trainer)
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel(
        setup="from viceroy.actor import *; procs = this_host().spawn_procs({'gpus': 2})"
    ) as kernel:
        yield kernel


def viceroy(*words, controller, typed=""):
    command = [sys.executable, "-m", "viceroy", *words, "--controller", str(controller)]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)


def test_a_breakpoint_in_a_cell_survives_running_it_again(kernel):
    number = kernel.run(CELL).reply["execution_count"]
    shown = kernel.run(f"%break mesh 1 In[{number}]:6 if {{rank}} == {{1}}")
    assert f"In[{number}]:6 on trainers 1, if {{rank}} == {{1}}" in shown.result
    assert "verified" in shown.displays[0]["text/html"]
    kernel.run(CELL)

    waiting = kernel.start("pending = mesh.step.call(); pending.get()")
    kernel.wait_until(lambda: "%attach trainers 1" in waiting.stderr)
    kernel.interrupt()
    kernel.finish(waiting)
    view = kernel.run("from viceroy import debug; debug.paused()").displays[0]["text/html"]
    assert "share = 10 //" in view
    prompt = kernel.run("%attach trainers 1", answers=["list", "divisor = 5", "c"])
    assert "->\t        share = 10 //" in prompt.stdout
    assert kernel.run("list(pending.get().values())").result == "[10, 2]"
    assert "no breakpoints" in kernel.run("%break --clear").result


def test_debug_opens_the_failing_rank_and_still_works_locally(kernel):
    kernel.run(CELL)
    assert kernel.execute("mesh.step.call(0).get()").error["ename"] == "ActorError"
    prompt = kernel.run("%debug", answers=["p f'{rank=} {divisor=}'", "q"])
    assert "rank=0 divisor=0" in prompt.stdout and "ZeroDivisionError" in prompt.stdout
    kernel.execute("(lambda here: 1 / 0)(41)")
    assert "42" in kernel.run("%debug", answers=["p here + 1", "q"]).stdout


def test_an_interrupt_breaks_off_an_expression_and_keeps_the_prompt(kernel, tmp_path):
    kernel.run(CELL)
    started = tmp_path / "started"
    prompt = kernel.start(
        "%attach mesh 0 --pause", answers=[f"open({str(started)!r}, 'w'); exec('while 1: pass')"]
    )
    kernel.wait_until(started.exists)
    prompt.answers.extend(["p 6 * 7", "q"])
    kernel.interrupt()
    kernel.finish(prompt)
    assert "Interrupted" in prompt.stdout and "42" in prompt.stdout


def test_magics_explain_bad_input(kernel):
    kernel.run(CELL)
    for magic, reason in [
        ("%attach nobody", "no mesh named 'nobody'"),
        ("%attach mesh 7", "rank 7 is out of range"),
        ("%break mesh gpus= step", "cannot read the ranks"),
        ("%break mesh step if 1 +", "is not valid"),
        ("%break --remove 99", "no breakpoint 99"),
        ("%break --nope", "unrecognized"),
    ]:
        cell = kernel.execute(magic)
        assert reason in cell.stderr + cell.traceback, magic


SCRIPT = """\
    import os, sys
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    rank, step, done = dist.get_rank(), 0, 0
    print("training", flush=True)
    while not done:
        step += 1
        votes = torch.tensor(int(step < 0))
        dist.all_reduce(votes)
        done = votes.item()
    print(f"finished with {done} votes")
"""


def test_the_command_line_debugs_a_running_torchrun_script(tmp_path):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    command = [sys.executable, "-m", "viceroy", "run", "--nproc-per-node", "2", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            assert "training" in job.stdout.readline()

            def run(*words, typed=""):
                done = viceroy(*words, controller=job.pid, typed=typed)
                assert done.returncode == 0, done.stderr
                return done.stdout

            def both_running():  # One waits, for as long as the other starts or lacks a CPU.
                rows = json.loads(run("ps", "--json"))
                return [row["state"] for row in rows] == ["running"] * 2 and rows

            rows = until(both_running, "both ranks to run")
            mesh = rows[0]["mesh"]
            run("break", mesh, "1", "train.py:9", "--if", "step > 0")
            # The client goes away, and the rank stays for the next one.
            assert "(1, 0)" in run("attach", mesh, "1", "--wait", typed="p rank, done\n")
            assert run("attach", mesh, "1", typed="where\n").count("<module>()") == 2
            assert "paused" in run("ps").splitlines()[2]
            refused = viceroy("attach", "nobody", "0", controller=job.pid)
            assert (refused.returncode, "no mesh named" in refused.stderr) == (2, True)

            typed = f"nonsense\nl\npause {mesh} 0\ncast {mesh} ranks(0:2) p rank\n"
            typed += f"attach {mesh} 1\n!step = -5\ndetach\ncontinue\nq\n"
            shown = run("debug", typed=typed)
            assert "no command 'nonsense'" in shown and "train.py:9 in <module>" in shown
            assert "the collective all_reduce" in shown and "[rank 0] 0\n[rank 1] 1" in shown
            assert "finished with 1 votes" in job.communicate(timeout=120)[0]
            assert job.returncode == 0
        finally:
            job.terminate()


def test_a_spawned_worker_stops_and_a_script_can_end_while_a_rank_is_stopped(run_script):
    done = run_script("""
        import multiprocessing, pdb
        from viceroy import debug
        from viceroy.actor import Actor, endpoint, this_host

        class Parent(Actor):
            @endpoint
            def start(self):
                code = "import pdb\\nsecret = 42\\npdb.set_trace()\\nsecret"
                child = multiprocessing.get_context("spawn").Process(target=exec, args=(code, {}))
                child.start()
                child.join()
                breakpoint()
                print("ran to its end")

        if __name__ == "__main__":
            this_host().spawn_procs({"gpus": 1}).spawn("parent", Parent).start.call()
            stopped = debug.wait(timeout=60)
            print(stopped, stopped.eval("secret"))
            stopped.resume()
            print(debug.wait(timeout=60))
    """)
    assert done.returncode == 0, done.stderr
    assert "rank 0 (SpawnProcess-1): 42" in done.stdout
    assert "in start (breakpoint())" in done.stdout and "ran to its end" in done.stdout


def test_breakpoint_in_the_controller_is_the_usual_pdb_without_an_editor(run_script):
    done = run_script(
        """
        from viceroy.actor import this_host
        this_host().spawn_procs({"gpus": 1}).initialized.get()
        x = 41
        breakpoint()
        print("went on")
        """,
        input="p x + 1\nc\n",
    )
    assert "(Pdb) 42" in done.stdout and "went on" in done.stdout
