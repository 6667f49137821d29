"""Where the system lets no process read another's memory."""

import json

PROGRAM = """
import ctypes, json, os, threading, time
from viceroy import debug
from viceroy.actor import Actor, current_rank, endpoint, this_host

libc = ctypes.CDLL(None)
PR_SET_DUMPABLE, PR_CAPBSET_DROP, CAP_SYS_PTRACE = 4, 24, 19
libc.prctl(PR_CAPBSET_DROP, CAP_SYS_PTRACE, 0, 0, 0)  # Or root's agent could read anything.

class Worker(Actor):
    @endpoint
    def hide(self):
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
        return os.getpid()

    @endpoint
    def run(self):
        rank = current_rank().rank
        if rank == 1:
            time.sleep(999)
        if rank == 3:
            sum(range(10**18))
        threading.Event().wait()

workers = this_host().spawn_procs({"gpus": 4}).spawn("workers", Worker)
pids = list(workers.hide.call().get().values())
workers.run.broadcast()
calm = workers.slice(gpus=slice(0, 3))
while [len(group.frames) for group in debug.stacks(calm).groups] != [1, 3]:
    time.sleep(0.05)
while not any(g.state == "no answer" for g in debug.stacks(workers.slice(gpus=3)).groups):
    time.sleep(0.05)
report = debug.stacks(workers, locals=True)
print(json.dumps([report.to_json(), debug.profile(calm, 1).to_json()]), flush=True)
os._exit(0)
"""


def test_procs_report_on_themselves_and_the_report_says_so(run_script):
    report, profile = json.loads(run_script(PROGRAM).stdout)
    groups = [
        (group["ranks"], group["state"], [frame["source"] for frame in group["frames"]][0])
        for group in report["groups"]
    ]
    assert groups == [
        ([3], "no answer", "sum(range(10**18))"),
        ([1], "waiting", "time.sleep(999)"),
        ([0, 2], "waiting", "threading.Event().wait()"),
    ]
    assert report["groups"][2]["frames"][0]["locals"]["rank"] == {"0": "0", "2": "2"}
    dumped, reported = report["notes"]
    assert reported.startswith("workers ranks 0-2: the system forbids reading its memory, so it")
    assert dumped.startswith("workers rank 3: ") and "signal handler" in dumped
    assert [difference["ranks"] for difference in profile["differences"]] == [[1]]
