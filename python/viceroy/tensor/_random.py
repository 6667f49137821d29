"""While a mesh is active, torch's functions for seeds and generator states act on its ranks.

They are no operators, so they have to be replaced. With no active mesh they do as before."""

import functools
from typing import Any

import torch

from viceroy.tensor import _scope, _sites
from viceroy.tensor._arguments import OpaqueRef
from viceroy.tensor._remote import Remote
from viceroy.tensor._tensor import Tensor


def _seed(seed: int) -> None:
    torch.manual_seed(seed)


def _save() -> OpaqueRef:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return OpaqueRef((torch.get_rng_state(), on_gpu))


def _restore(state: OpaqueRef) -> None:
    on_cpu, on_gpu = state.value
    torch.set_rng_state(on_cpu)
    if on_gpu is not None:
        torch.cuda.set_rng_state(on_gpu)


def _truncated(tensor: Any, *bounds: float) -> None:
    torch.nn.init.trunc_normal_(tensor, *bounds)


def _overwrites(tensor: Any, *_: float) -> None:
    tensor.zero_()


def _is_for_the_ranks() -> bool:
    return _scope.active_place() is not None and not _sites.wants_local_tensors()


@functools.cache
def install() -> None:
    seed_here, save_here, restore_here = (
        torch.random._manual_seed_impl,  # `manual_seed` looks it up, however that was imported.
        torch.get_rng_state,
        torch.set_rng_state,
    )

    def manual_seed(seed: Any) -> Any:
        generator = seed_here(seed)
        if _is_for_the_ranks():
            Remote(_seed, "inspect")(int(seed))
        return generator

    @functools.wraps(save_here)
    def get_rng_state() -> Any:
        """`torch.utils.checkpoint` repeats dropout by it."""
        return Remote(_save, OpaqueRef)() if _is_for_the_ranks() else save_here()

    @functools.wraps(restore_here)
    def set_rng_state(new_state: Any) -> None:
        if isinstance(new_state, OpaqueRef):
            Remote(_restore, "inspect")(new_state)
        else:
            restore_here(new_state)

    truncate_here = torch.nn.init._no_grad_trunc_normal_

    def trunc_normal_(tensor: Any, *bounds: float, generator: Any = None) -> Any:
        """It draws until its values are in range, which only the ranks can tell."""
        if not isinstance(tensor, Tensor) or generator is not None:
            return truncate_here(tensor, *bounds, generator=generator)
        Remote(_truncated, _overwrites)(tensor, *bounds)
        return tensor

    torch.nn.init._no_grad_trunc_normal_ = trunc_normal_
    torch.random._manual_seed_impl = manual_seed
    torch.get_rng_state = torch.random.get_rng_state = get_rng_state
    torch.set_rng_state = torch.random.set_rng_state = set_rng_state
