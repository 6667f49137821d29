"""A recorded actor must not be able to tell."""

import datetime
import glob
import inspect
import os
import pickle
import random
import shutil
import time

import cloudpickle
import torch

from viceroy.actor import Actor, endpoint


class Prober(Actor):
    @endpoint
    def functions(self):
        class Timer:
            clock = time.monotonic

        tapped = [time.time, open, os.path.exists, os.stat, glob.iglob, random.seed.__func__]
        for dumps in (pickle.dumps, cloudpickle.dumps):
            assert [pickle.loads(dumps(each)) for each in tapped] == tapped
            assert pickle.loads(dumps(datetime.datetime.now))().year > 2000
        assert Timer().clock() > 0
        assert inspect.isbuiltin(open) and inspect.isfunction(os.path.abspath)
        assert "encoding" in inspect.signature(open).parameters
        assert os.stat in os.supports_dir_fd and shutil.rmtree.avoids_symlink_attacks
        return time.time, datetime.datetime.now

    @endpoint
    def compiled(self):
        def function(tensor):
            on_gpu = torch.cuda.is_available()
            return tensor + on_gpu + (os.environ.get("NOT_SET_ANYWHERE") is None)

        return torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(1)).item()


def test_tapped_functions_look_bind_and_pickle_as_the_originals(job):
    assert job.spawn(Prober).functions.call_one().get(60) == (time.time, datetime.datetime.now)


def test_taps_do_not_break_a_compiled_graph(job):
    assert job.spawn(Prober).compiled.call_one().get(200) == 1 + torch.cuda.is_available()
