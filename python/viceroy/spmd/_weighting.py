"""Weighs the losses of a batch's pieces, so that they add up to the loss of the whole batch.

The pieces are the microbatches of all ranks along `dp`. A mean over n of the batch's N targets
weighs n / N. But N is known only after the last piece, and the first one's backward pass cannot
wait for that. So N is guessed from the first, and the gradients are corrected at the end.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from viceroy.spmd import _probe
from viceroy.spmd._means import Term

_MOST_MEANS = 32


class _Tally:
    """Sums over pieces, which can be summed over ranks. The first column is for the terms that are
    no means, and then there is one for each mean, in their order in the loss."""

    def __init__(self) -> None:
        self.pieces = 0.0
        self.columns = [[0.0] * 5 for _ in range(1 + _MOST_MEANS)]

    def add(self, terms: dict[int, Term], times: int = 1) -> None:
        self.pieces += times
        for column, term in terms.items():
            count = term.count or 0
            for row, value in enumerate((1, count, count**2, term.scale, term.scale**2)):
                self.columns[column][row] += times * value

    def sum_over(self, mesh: DeviceMesh, device: torch.device) -> None:
        numbers = [self.pieces, *(each for column in self.columns for each in column)]
        tensor = torch.tensor(numbers, dtype=torch.float64, device=device)
        dist.all_reduce(tensor, group=mesh.get_group())
        self.pieces, self.columns = float(tensor[0]), tensor[1:].view(-1, 5).tolist()

    def counts(self) -> dict[int, float | None]:
        """For each term that occurs, its count in the batch. None if the pieces weigh the same in
        it: also where its scale varies, since the loss function then weighs them itself."""
        found: dict[int, float | None] = {}
        for column, (times, count, _, *scales) in enumerate(self.columns):
            if times:
                found[column] = count if column and _are_equal(times, *scales) else None
        return found

    def is_even(self, column: int) -> bool:
        times, count, squares, *_ = self.columns[column]
        return times == self.pieces and _are_equal(times, count, squares)


def _are_equal(times: float, total: float, squares: float) -> bool:
    return math.isclose(total**2, times * squares, rel_tol=1e-14)


class Weighting:
    """For one batch, on the ranks that compute its loss."""

    def __init__(self, microbatches: int, dp: DeviceMesh | None, device: torch.device) -> None:
        self._microbatches, self._dp, self._device = microbatches, dp, device
        self._tally = _Tally()
        self._guesses: dict[int, float | None] | None = None

    def weigh(self, loss: torch.Tensor, terms: list[Term]) -> torch.Tensor:
        """The loss of the next microbatch, such that the mean of all is the batch's."""
        means = [each for each in terms if each.count is not None]
        others = [each.total for each in terms if each.count is None]
        if len(means) > _MOST_MEANS:
            means, others = [], [loss]
        columns = dict(enumerate(means, 1)) | ({0: Term(sum(others))} if others else {})
        self._tally.add(columns)
        if self._guesses is None:
            first = _Tally()
            first.add(columns, self._microbatches)
            self._guesses = self._summed(first).counts()
        divisors = {column: self._divisor(column, term) for column, term in columns.items()}
        if all(divisors[column] == term.count for column, term in columns.items()):
            return loss
        weighted = sum(term.total / (divisors[column] or 1) for column, term in columns.items())
        return weighted.to(loss.dtype)

    def _divisor(self, column: int, term: Term) -> float | None:
        """The count of an average piece."""
        if (guess := self._guess(column)) is None:
            return term.count
        return guess / (self._microbatches * (self._dp.size() if self._dp else 1))

    def _guess(self, column: int) -> float | None:
        assert self._guesses is not None
        guess = self._guesses.get(column, 0) if column else None
        return None if guess is None else guess or 1

    def _summed(self, tally: _Tally) -> _Tally:
        if self._dp:
            tally.sum_over(self._dp, self._device)
        return tally

    def correction(self) -> float:
        """After the last microbatch: what to multiply the loss and the gradients by. NaN if the
        terms need different factors. The batch must then run again, now with the right weights."""
        tally, self._tally = self._summed(self._tally), _Tally()
        counts, factors = tally.counts(), []
        for column, count in counts.items():
            guess = self._guess(column)
            if guess is None or count is None:
                factors.append(1.0 if guess is count or tally.is_even(column) else math.nan)
            elif count:
                factors.append(guess / count)
        self._guesses = counts
        factor = factors[0] if factors else 1.0
        return factor if all(math.isclose(each, factor) for each in factors) else math.nan


class NewGradients:
    """Keeps the gradients of one batch apart from those that have accumulated before it."""

    def __init__(self) -> None:
        self._earlier: dict[torch.Tensor, Any] = {}

    def include(self, leaves: Iterable[torch.Tensor]) -> None:
        for leaf in leaves:
            if leaf not in self._earlier:
                self._earlier[leaf], leaf.grad = leaf.grad, None

    def include_those_of(self, loss: torch.Tensor) -> None:
        """The loss function may have parameters that are not the model's."""
        self.include(_probe.upstream([loss.grad_fn], ())[1])

    def discard(self) -> None:
        for leaf in self._earlier:
            leaf.grad = None

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def accumulate(self, factor: float) -> None:
        while self._earlier:
            leaf, earlier = self._earlier.popitem()
            if leaf.grad is not None and factor != 1:
                leaf.grad.mul_(factor)
            if earlier is not None:
                leaf.grad = earlier if leaf.grad is None else earlier.add_(leaf.grad)
