import sys
import time

import cloudpickle
import pytest
import torch.distributed as dist

import faulty_jobs
from viceroy import debug
from viceroy.actor import Actor, current_rank, endpoint
from viceroy.spmd import setup_torch_elastic_env

cloudpickle.register_pickle_by_value(faulty_jobs)
cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Rank(Actor):
    @endpoint
    def join(self, **options):
        dist.init_process_group("gloo", **options)

    @endpoint
    def run(self, program):
        self.model = program(current_rank().rank)


@pytest.fixture
def world(spawn_procs):
    """Makes a mesh of `Rank`, by default with its world group."""

    def make(size=4, join=True, procs=None, **options):
        procs = procs or spawn_procs(size)
        setup_torch_elastic_env(procs)
        ranks = procs.spawn("ranks", Rank)
        if join:
            ranks.join.call(**options).get()
        return ranks

    return make


@pytest.fixture
def expect():
    """Checks the first finding. Until every rank has reached its place the job can rightly look
    healthy, or late, or show only some of its story. Any other finding fails at once."""

    def check(mesh, kind, ranks, *phrases, victims=None, **options):
        deadline = time.monotonic() + 60
        while True:
            report = debug.diagnose(mesh, **options)
            first = report.findings[0] if report.findings else None
            if len(report.findings) == 1 and (first.kind, first.ranks) == (kind, ranks):
                told = all(phrase in str(first) for phrase in phrases)
                if told and victims in (None, first.victims):
                    return first
            assert time.monotonic() < deadline, f"wanted {phrases} and victims {victims}:\n{report}"
            assert first is None or first.kind == "straggler" or first.kind == kind, report

    return check
