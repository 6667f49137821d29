"""Hooks torch.distributed in each proc that imports torch."""

import sys

from viceroy import collectives
from viceroy._runtime import hooks


def before_fork() -> None:
    if "torch" in sys.modules:
        collectives.install()


def start_proc() -> None:
    hooks.when_imported("torch", lambda _: collectives.install())
