"""The one place that sees torch.distributed: every c10d operator, and the making of groups.

Internal to Viceroy. Importing it does not import torch; `install` does.
"""

from viceroy import _patches, _torch
from viceroy._collectives.events import (
    Collective,
    Group,
    Rendezvous,
    Server,
    Subscriber,
    serve,
    subscribe,
    unsubscribe,
)
from viceroy._features import COLLECTIVES

__all__ = [
    "Collective",
    "Group",
    "Rendezvous",
    "Server",
    "Subscriber",
    "are_visible",
    "install",
    "serve",
    "subscribe",
    "unsubscribe",
]


def are_visible() -> bool:
    """Whether this torch has collectives, and all that it takes to follow them."""
    import torch.distributed

    return bool(torch.distributed.is_available()) and _torch.supports(COLLECTIVES)


def install() -> None:
    """Hooks torch.distributed in this process, once. The plugin does so in every proc."""
    if are_visible():
        from viceroy._collectives import groups

        groups.install()
        # Or Dynamo would compile each one that runs where a compiled function breaks its graph.
        _patches.for_each_code(_torch.never_compiled)
