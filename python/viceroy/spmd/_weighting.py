"""Weighs the losses of a batch's pieces, so that they add up to the loss of the whole batch.

The pieces are the microbatches of all ranks along `dp`. A mean over n of the batch's N targets
weighs n / N. But N is known only after the last piece, and the first one's backward pass cannot
wait for that. So N is guessed from the first, and the gradients are corrected at the end.

A sum over the batch keeps its divisor instead. Nothing in `total / 8` says whether 8 is a constant
or the number of samples, so the loss function is tried once with each sample of a piece twice.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from viceroy.spmd import _probe
from viceroy.spmd._means import Means, Term

_MOST_MEANS = 32
_LOST = 1 + _MOST_MEANS


class _Column(NamedTuple):
    """Sums over the pieces that have one term."""

    times: float = 0
    #: How many have a count other than 0.
    filled: float = 0
    counts: float = 0
    count_squares: float = 0
    scales: float = 0
    scale_squares: float = 0
    #: In how many it is known to be a sum over the batch, and in how many it may be.
    sums: float = 0
    doubts: float = 0

    @property
    def has_one_count(self) -> bool:
        return _are_equal(self.filled, self.counts, self.count_squares)


class _Tally:
    """Sums over pieces, which can be summed over ranks. The first column is for the terms that are
    no means, then there is one for each mean in its order in the loss, and one for `Means.lost`."""

    def __init__(self) -> None:
        self.columns = [_Column()] * (2 + _MOST_MEANS)

    def add(self, terms: dict[int, Term], sums: dict[Any, bool], times: int = 1) -> None:
        for column, term in terms.items():
            count, scale = term.count or 0, term.scale
            is_sum = sums.get((column, term.sites)) if term.sites and count else False
            new = (1, bool(count), count, count**2, scale, scale**2, bool(is_sum), is_sum is None)
            pairs = zip(self.columns[column], new, strict=True)
            self.columns[column] = _Column._make(old + times * each for old, each in pairs)

    def sum_over(self, mesh: DeviceMesh, device: torch.device) -> None:
        tensor = torch.tensor(self.columns, dtype=torch.float64, device=device)
        dist.all_reduce(tensor, group=mesh.get_group())
        self.columns = list(map(_Column._make, tensor.tolist()))

    def counts(self) -> dict[int, float | None]:
        """For each term that occurs, its count in the batch. None if the pieces weigh the same in
        it: also where its scale varies, since the loss function then weighs them itself."""
        found: dict[int, float | None] = {}
        for index, column in enumerate(self.columns[:_LOST]):
            if not column.times:
                continue
            if not index or not _are_equal(column.times, column.scales, column.scale_squares):
                found[index] = None
            elif column.sums and column.has_one_count:
                found[index] = column.counts / column.filled
            else:
                found[index] = column.counts
        return found

    def doubts(self) -> list[int]:
        """The terms with one divisor for all pieces, which may be a count or a constant."""
        return [at for at, each in enumerate(self.columns) if each.doubts and each.has_one_count]

    def is_even(self, index: int) -> bool:
        column, pieces = self.columns[index], self.columns[_LOST].times
        return not column.sums and _are_equal(pieces, column.counts, column.count_squares)


def _are_equal(times: float, total: float, squares: float) -> bool:
    return math.isclose(total**2, times * squares, rel_tol=1e-14)


def _columns_of(loss: torch.Tensor, terms: list[Term]) -> dict[int, Term]:
    means = [each for each in terms if each.count is not None]
    others = [each.total for each in terms if each.count is None]
    if len(means) > _MOST_MEANS:
        means, others = [], [loss]
    return dict(enumerate(means, 1)) | ({0: Term(sum(others))} if others else {})


class Weighting:
    """For one batch, on the ranks that compute its loss."""

    def __init__(
        self, microbatches: int, dp: DeviceMesh | None, device: torch.device, sums: dict[Any, bool]
    ) -> None:
        """`sums` says which terms are sums over the batch. It is added to, for later batches."""
        self._microbatches, self._dp, self._device, self._sums = microbatches, dp, device, sums
        self._tally = _Tally()
        self._guesses: dict[int, float | None] | None = None
        self._pieces: list[dict[int, Term]] = []

    def add(self, loss: torch.Tensor, means: Means) -> None:
        """For each microbatch in turn."""
        columns = _columns_of(loss, means.terms) | {_LOST: Term(0, means.lost)}
        self._pieces.append({at: replace(each, total=0) for at, each in columns.items()})
        if self._guesses is None and self._microbatches > 1:
            first = _Tally()
            first.add(self._pieces[0], self._sums, self._microbatches)
            self._guesses = self._summed(first).counts()

    def count(self) -> None:
        """After the last microbatch."""
        self._tally = _Tally()
        for piece in self._pieces[: self._microbatches]:
            self._tally.add(piece, self._sums)
        self._summed(self._tally)

    @property
    def has_doubts(self) -> bool:
        return bool(self._tally.doubts())

    @property
    def has_lost_weights(self) -> bool:
        return not self._tally.is_even(_LOST)

    def fullest_piece(self) -> int:
        doubts = self._tally.doubts()
        sizes = [
            sum(bool(each[at].magnitude) for at in doubts if at in each) for each in self._pieces
        ]
        return sizes.index(max(sizes))

    def settle(self, piece: int, loss: torch.Tensor, means: Means) -> None:
        """Given the loss for each sample of that piece twice. A sum doubles, and a mean stays."""
        once, twice = self._pieces[piece], _columns_of(loss, means.terms)
        doubts = self._tally.doubts()
        votes = torch.zeros(len(doubts), device=self._device)
        for index, at in enumerate(doubts):
            if at in once and at in twice and once[at].count:
                weight = 1 if once[at].magnitude else 1e-6
                votes[index] = weight if once[at].grows_to(twice[at]) else -weight
        if self._dp:
            dist.all_reduce(votes, group=self._dp.get_group())
        for at, vote in zip(doubts, votes.tolist(), strict=True):
            for each in self._pieces:
                if at in each:
                    self._sums[at, each[at].sites] = vote > 0
        self.count()

    def weigh(self, loss: torch.Tensor, means: Means) -> torch.Tensor:
        """The loss of a microbatch, such that the mean of all is the batch's."""
        if self._guesses is None:
            self._guesses = self._tally.counts()
        columns = _columns_of(loss, means.terms)
        divisors = {column: self._divisor(column, term) for column, term in columns.items()}
        if all(divisors[at] == term.count != 0 for at, term in columns.items()):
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
        """After `count`: what to multiply the loss and the gradients by. NaN if the
        terms need different factors. The batch must then run again, now with the right weights."""
        tally = self._tally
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
