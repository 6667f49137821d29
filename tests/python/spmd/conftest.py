import math

import pytest

from split_models import Rank
from viceroy.actor import this_host


@pytest.fixture(scope="module")
def run():
    """`run({"dp": 2, "tp": 2}, program, *args)` gives each rank's `program(mesh, *args)`."""
    procs, meshes = {}, {}

    def run(sizes, program, *args):
        count, key = math.prod(sizes.values()), tuple(sizes.items())
        if count not in procs:
            procs[count] = this_host().spawn_procs({"all": count})
        if key not in meshes:
            shaped = procs[count].split(all=tuple(sizes), **sizes)
            meshes[key] = shaped.spawn("ranks", Rank)
        answers = meshes[key].run.call(program, *args)
        # An error does not wait for the slower ranks, and the next mesh may use the same group.
        meshes[key].run.call(lambda mesh: None).get(240)
        return list(answers.get(240).values())

    with pytest.MonkeyPatch.context() as patch:
        heavy = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")]
        patch.setenv("VICEROY_PRELOAD", " ".join(["torch.distributed.pipelining", *heavy]))
        patch.setenv("VICEROY_RECORD", "off")
        yield run
    for each in procs.values():
        each.stop(timeout=0.3).get(60)
