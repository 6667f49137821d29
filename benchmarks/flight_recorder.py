"""What PyTorch's Flight Recorder and Viceroy each report on the same faulty programs.

Flight Recorder gets its best chance: four plain processes with it switched on, a dump from each
rank that can still run Python once the fault has set in, and torch's own analyser on the dumps.
"""

import contextlib
import logging
import multiprocessing
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "python"))
os.environ |= {"TORCH_FR_BUFFER_SIZE": "2000", "OMP_NUM_THREADS": "1"}

import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp
from torch.distributed.flight_recorder import fr_trace

import faulty_jobs

RANKS = 4
SETTLE = 3.0  # Seconds for a fault to set in.


def plain_rank(rank: int, program: str, folder: Path, ready: threading.Barrier) -> None:
    os.setpgrp()
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)

    def dump() -> None:
        trace = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
        # gloo leaves its groups unnamed in a dump, on which the analyser raises KeyError.
        trace["pg_config"] = {
            group.group_name: {"desc": group.group_desc, "ranks": str(list(members))}
            for group, members in dist.distributed_c10d._world.pg_group_ranks.items()
            if isinstance(group, dist.ProcessGroup)
        }
        (folder / "dumps" / f"rank_{rank}").write_bytes(pickle.dumps(trace))

    ready.wait()
    threading.Timer(SETTLE, dump).start()
    with contextlib.suppress(RuntimeError):
        getattr(faulty_jobs, program)(rank)
    time.sleep(600)


class Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text += record.getMessage() + "\n"


def flight_recorder(program: str) -> str:
    forks = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "dumps").mkdir()
        ready = forks.Barrier(RANKS + 1)
        ranks = [
            forks.Process(target=plain_rank, args=(rank, program, folder, ready))
            for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        ready.wait()
        time.sleep(SETTLE + 1)
        for process in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid or 0, signal.SIGKILL)
            process.join()
        undumped = [rank for rank in range(RANKS) if not (folder / f"dumps/rank_{rank}").exists()]
        verdict = analyse(folder / "dumps")
    return f"no dump from {undumped}; {verdict}" if undumped else verdict


def analyse(dumps: Path) -> str:
    """The first thing that the analyser objects to, in short."""
    logger = logging.getLogger("Flight Recorder")
    logger.handlers = [collector := Collector()]
    try:
        fr_trace.main([str(dumps), "--prefix", "rank_", "--allow-incomplete-ranks"])
    except Exception as error:
        return f"the analyser raises {type(error).__name__}"
    if "-v" in sys.argv:
        print(collector.text)
    first = re.split(r"collective stack trace", collector.text)[0]
    operation = "".join(re.findall(r"collective: gloo:(\w+)", first)[:1])
    if missing := re.search(r"missing ranks: \{(.*)\}", first):
        return f"{operation}: missing ranks [{missing[1]}]"
    if culprits := re.findall(r"Culprit rank (\d+); Error type: (\w+)", first):
        return f"{operation}: {culprits[0][1]}, culprits {sorted(int(r) for r, _ in culprits)}"
    return "cannot decide" if "cannot decide" in first else "nothing"


def viceroy(programs: list[str]) -> dict[str, str]:
    import viceroy.actor
    from viceroy import debug
    from viceroy.actor import Actor, current_rank, endpoint, this_host
    from viceroy.spmd import setup_torch_elastic_env

    class Rank(Actor):
        @endpoint
        def join(self) -> None:
            dist.init_process_group("gloo")

        @endpoint
        def run(self, program: str) -> None:
            self.model = getattr(faulty_jobs, program)(current_rank().rank)

    viceroy.actor.unhandled_fault_hook = lambda failure: None
    verdicts = {}
    for program in programs:
        procs = this_host().spawn_procs({"gpus": RANKS})
        setup_torch_elastic_env(procs)
        ranks = procs.spawn("ranks", Rank)
        ranks.join.call().get()
        ranks.run.call(program)
        time.sleep(SETTLE)
        replicas = "self.model" if program == "drifting_replicas" else None
        findings = debug.diagnose(ranks, replicas=replicas).findings
        verdicts[program] = f"`{findings[0].kind}` {findings[0].ranks}" if findings else "nothing"
        procs.stop().get()
    return verdicts


def main() -> None:
    programs = [word for word in sys.argv[1:] if word != "-v"] or [
        name
        for name, value in vars(faulty_jobs).items()
        if getattr(value, "__module__", "") == "faulty_jobs"
        and getattr(value, "__code__", main.__code__).co_varnames[:1] == ("rank",)
    ]
    theirs = {program: flight_recorder(program) for program in programs}  # Before any thread.
    ours = viceroy(programs)
    print("| Program | Flight Recorder | Viceroy |\n|---|---|---|")
    for program in programs:
        print(f"| `{program}` | {theirs[program]} | {ours[program]} |")


if __name__ == "__main__":
    main()
