"""A clock that stands still while any rank is paused in the debugger."""

from time import monotonic

# (seconds spent paused, when the current pause began or None). Replaced whole, so it needs no lock.
_state: tuple[float, float | None] = (0.0, None)


def set_paused(paused: bool) -> None:
    """Tells this proc whether any rank is paused. Idempotent; call it from one thread."""
    global _state
    lost, since = _state
    if paused and since is None:
        _state = (lost, monotonic())
    elif not paused and since is not None:
        _state = (lost + monotonic() - since, None)


def running_time() -> float:
    lost, since = _state
    return (monotonic() if since is None else since) - lost
