"""Puts the taps on Python and on torch in place, once for each process."""

import functools
import sys
from types import ModuleType
from typing import Any

from viceroy import _patches, _torch
from viceroy._features import REPLAY
from viceroy._native import trace as native
from viceroy._patches import Named
from viceroy._replay.inputs import environment, filesystem, gpu, taps
from viceroy._runtime.core import hooks

_tap, _listing = Named(taps.tap), Named(taps.listing_tap)
_MAKERS: dict[str, Any] = {
    "open": filesystem.open_tap,
    "open_descriptor": filesystem.descriptor_tap,
    "look": Named(filesystem.looking_tap),
    "change": Named(filesystem.changing_tap),
    "resolve": Named(filesystem.resolving_tap),
    "load_extension": filesystem.extension_tap,
    "read_variable": environment.reading_tap,
    "list_variables": environment.listing_tap,
    "input": _tap,
    "listing": _listing,
    "seed": taps.seeding_tap,
}
_now = Named(lambda name, original: taps.tap(name.removeprefix("datetime."), original))
#: By the module whose import they wait for.
_LATER: dict[str, tuple[_patches.Patches, dict[str, Any]]] = {
    "glob": (_patches.GLOB, {"input": _tap, "listing": _listing}),
    "datetime": (_patches.DATETIME, {"input": _now}),
    "torch.cuda": (_patches.CUDA, {"input": _tap, "fact": Named(gpu.fact_tap)}),
    "torch.accelerator": (_patches.ACCELERATOR, {"fact": Named(gpu.fact_tap)}),
    "torch": (_patches.TORCH_SAVE, {"save": filesystem.saving_tap}),
}


def prepare_taps() -> None:
    """In the zygote."""
    _patches.INPUTS.prepare(**_MAKERS)
    for module, (patches, makers) in _LATER.items():
        if module in sys.modules:
            patches.prepare(**makers)


@functools.cache
def tap_inputs() -> bool:
    """False if nothing can be recorded or replayed."""
    if not _patches.INPUTS.apply(**_MAKERS):
        return False
    native.interpose()
    for module in _LATER:
        hooks.when_imported(module, _tap_module)
    hooks.when_imported("torch", _tap_torch)
    return True


def _tap_module(module: ModuleType) -> None:
    patches, makers = _LATER[module.__name__]
    patches.apply(**makers)


def _tap_torch(torch: ModuleType) -> None:
    taps.is_compiling = torch.compiler.is_dynamo_compiling
    if _torch.supports(REPLAY):
        from viceroy._replay.inputs import training

        training.install()
