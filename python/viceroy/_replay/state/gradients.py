"""Notices the first step whose gradients are not finite, before the optimizer spreads that."""

from typing import Any

from viceroy._replay.format import digest, tensors

_SAMPLE = 256


def _gradients_of(optimizer: Any, every: bool) -> list[Any]:
    if getattr(optimizer, "found_inf", None) is not None:  # A GradScaler will skip the step.
        return []
    groups = [group["params"] for group in optimizer.param_groups]
    chosen = [each for some in groups for each in (some if every else some[:1] + some[-1:])]
    found = [tensors.local(each.grad) for each in chosen if each.grad is not None]
    return list(filter(tensors.is_plain, found))


def samples_of(optimizer: Any) -> list[Any]:
    """Of the first and the last gradient of each group."""
    return [each.detach().reshape(-1)[:_SAMPLE] for each in _gradients_of(optimizer, False)]


def is_on_gpu(optimizer: Any) -> bool:
    held = optimizer.param_groups[-1]["params"]
    return bool(held and tensors.local(held[-1]).is_cuda)


class GradientWatch:
    """The recorder and the player tell it the same things."""

    def __init__(self) -> None:
        #: Whether a collective of this backward pass has had an input, and one that is not finite.
        self.reduced = self.fed = False

    def contributed(self, digests: list[digest.Digest], in_backward: bool) -> None:
        if in_backward:
            self.reduced = True
            self.fed = self.fed or not all(map(digest.is_finite, digests))

    def before_update(self, optimizer: Any) -> tuple[bool, bool]:
        return self.verdict(_gradients_of(optimizer, every=self.fed))

    def verdict(self, gradients: list[Any]) -> tuple[bool, bool]:
        """Whether the gradients are not finite, and whether this rank made them so."""
        fed, reduced = self.fed, self.reduced
        self.fed = self.reduced = False
        flawed = not all(digest.is_finite(digest.of_first(each, _SAMPLE)) for each in gradients)
        return flawed, flawed and (fed or not reduced)
