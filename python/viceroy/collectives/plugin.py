"""Hooks torch.distributed in each proc that imports torch."""

from viceroy import collectives
from viceroy._runtime import hooks


def start_proc() -> None:
    hooks.when_imported("torch", lambda _: collectives.install())
