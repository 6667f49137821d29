"""What the tests of `parallelize` run on each rank."""

import contextlib
import io

import torch
import torch.distributed as dist

from viceroy import spmd
from viceroy.actor import Actor, endpoint


class Rank(Actor):
    def __init__(self):
        torch.set_num_threads(1)
        self.mesh = spmd.device_mesh(device_type="cpu")

    @endpoint
    def run(self, program, *args):
        return program(self.mesh, *args)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def own_share(mesh, tokens):
    if "dp" not in mesh.mesh_dim_names:
        return tokens
    return tokens.chunk(mesh["dp"].size())[mesh.get_local_rank("dp")]


def split(mesh, make, **options):
    """The model as one process has it, the split one, and the plan. Ranks start unlike."""
    torch.manual_seed(0)
    alone = make()
    torch.manual_seed(dist.get_rank())
    with contextlib.redirect_stdout(io.StringIO()) as plan:
        return alone, spmd.parallelize(make(), mesh, **options), plan.getvalue()


def label(value):
    return "-".join(f"{k}{v}" for k, v in value.items()) if isinstance(value, dict) else None
