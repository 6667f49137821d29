"""Where the scripts of this folder fail: on the rank FAIL_RANK, in the step FAIL_STEP."""

import os


def is_due(step):
    return (int(os.environ["RANK"]), step) == (
        int(os.environ["FAIL_RANK"]),
        int(os.environ["FAIL_STEP"]),
    )


def check(step, loss):
    """The error's text has every bit of the loss."""
    if is_due(step):
        raise ValueError(f"planted, at a loss of {loss.item().hex()}")
