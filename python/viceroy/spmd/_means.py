"""Finds the means and sums that a loss is made of, and what each is divided by.

A loss function returns one number. To give the loss of a whole batch from those of its pieces, we
must know that this number is, say, a sum over 37 targets divided by 37.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from viceroy.spmd._calls import ARITHMETIC, UNCHANGED, Call, Calls, Factor, is_scalar

#: By their names in torch. Each has the place of its targets among its arguments.
_OVER_TARGETS = {"cross_entropy": 1, "nll_loss": 1, "linear_cross_entropy": 2}
_OVER_ELEMENTS = {
    *("mean", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}
_SUMS = {"sum", "nansum", "count_nonzero"}
_OF_ONE_NUMBER = {"sum", "mean", "nan_to_num", "__getitem__", *UNCHANGED}


@dataclass(frozen=True)
class Term:
    """A part of a loss: `total / count`, or just `total` if it is no mean or sum that we know."""

    total: Any
    count: float | None = None
    #: What the loss function has multiplied the mean by. `total` includes it.
    scale: float = 1.0
    #: For a sum whose `count` may be a mere constant: where it was made, and where divided.
    sites: tuple[Any, ...] = ()
    #: For such a sum: how many items it is over, and the sum of their absolute values.
    items: int = 0
    magnitude: Any = 0.0
    over_targets: bool = False

    @property
    def value(self) -> Any:
        return self.total / (self.count or 1)

    def grows_to(self, doubled: "Term") -> bool:
        """Whether it is a sum over the batch, given the term for each of its samples twice."""
        if not math.isclose(self.count or 0, doubled.count or 0, rel_tol=1e-4):
            return False
        more_items = doubled.items > self.items
        if not self.magnitude:
            return more_items
        ratio = float(doubled.magnitude / self.magnitude)  # 1 or 2, but for dropout.
        return ratio > 1.4 or (more_items and abs(ratio - 1) > 0.2)


class Means:
    """Of one piece of a batch."""

    def __init__(self, calls: Calls, loss: torch.Tensor, samples: int | None) -> None:
        self._calls, self._samples = calls, samples
        self._terms: dict[int, list[Term]] = {}
        self._stacks: dict[int, list[list[Term]]] = {}
        self._sites: dict[int, Any] = {}
        #: The numbers that were computed from a mean or a sum.
        self._reduced: set[int] = set()
        self._divisors: set[int] = set()
        #: The counts of the means that reach the loss by a way that no weights can follow.
        self.lost = 0.0
        #: They add up to the loss, but for the NaN of a mean over nothing.
        self.terms = self._terms_of(loss)

    def _terms_of(self, loss: torch.Tensor) -> list[Term]:
        for call in self._calls.leading_to(loss):
            key, inputs = id(call.result), [id(each) for each in call.inputs]
            if call.name in {"mean", *_SUMS} or self._reduced.intersection(inputs):
                self._reduced.add(key)
            if call.result.dim():
                self._stacks[key] = self._follow_stack(call)
                found = _joined(self._stacks[key])
            else:
                found = self._follow(call)
            self._terms[key], self._sites[key] = found, call.site
        terms = self._terms.get(id(loss)) or [Term(loss)]
        if self._samples and self._is_a_loop_over(self._samples, terms):
            return [Term(loss * self._samples, self._samples)]
        terms = [each for each in terms if not _is_zero(each.total)]
        # A call that we do not follow may have changed one of the numbers in place.
        parts = [_number(each.value) for each in terms]
        error = abs(sum(parts) - _number(loss))
        return [Term(loss)] if error > 0.02 * sum(map(abs, parts)) else terms

    def _is_a_loop_over(self, samples: int, terms: list[Term]) -> bool:
        """As `sum(loss_of(each) for each in batch) / len(batch)`, where samples weigh the same."""
        start, *others = terms
        if any(each.sites for each in others):
            return False
        return _is_zero(start.total) and len(others) == samples and samples in self._divisors

    def _follow(self, call: Call) -> list[Term]:
        """Nothing, if the result is not made of means and sums."""
        first = call.args[0]
        known = self._terms.get(id(first), [])
        if call.name in ARITHMETIC:
            return self._combine(ARITHMETIC[call.name], call) or self._lose(call)
        if parts := self._stacks.get(id(first)):
            if call.name not in ("sum", "mean"):
                return self._pick(parts, call) or self._lose(call)
            return _scaled(known, 1 / len(parts)) if call.name == "mean" else known
        if is_scalar(first):
            return known if call.name in _OF_ONE_NUMBER else self._lose(call)
        return self._reduce(call) if isinstance(first, torch.Tensor) else []

    def _lose(self, call: Call) -> list[Term]:
        if call.name.startswith("new_") or call.name.endswith("_like"):
            return []
        for term in (term for each in call.inputs for term in self._terms.get(id(each), [])):
            matters = _learns(term.total) if torch.is_grad_enabled() else term.over_targets
            if matters and not term.sites and call.result.is_floating_point():
                self.lost += term.count or 0
        return []

    def _pick(self, parts: list[list[Term]], call: Call) -> list[Term]:
        if call.name == "__getitem__" and isinstance(call.args[1], int):
            return parts[call.args[1]]
        return parts[0] if len(parts) == 1 and call.name in _OF_ONE_NUMBER else []

    def _follow_stack(self, call: Call) -> list[list[Term]]:
        """The terms of each element."""
        first = call.args[0]
        if call.name in ("stack", "cat", "hstack"):
            parts = [part for each in first for part in self._parts_of(each)]
            sites = {self._sites.get(id(each)) for each in first}
            looped = {len(parts)} if call.site is None else self._calls.looped_over
            if len(sites) == 1 and self._samples in looped:
                return []  # A loss for each sample, like those of `reduction="none"`.
            return parts if len(parts) == len(call.value) else []
        if ARITHMETIC.get(call.name) in ("mul", "div") and len(call.args) == 2:
            at = int(id(first) not in self._stacks and ARITHMETIC[call.name] == "mul")
            parts, other = self._stacks.get(id(call.args[at]), []), call.args[1 - at]
            if len(parts) == len(call.value) and not self._terms.get(id(other)):
                weights = torch.as_tensor(call.values[1 - at]).expand(len(parts))
                weights = weights if ARITHMETIC[call.name] == "mul" else 1 / weights
                return [_scaled(*each) for each in zip(parts, weights, strict=True)]
        elif call.name in _OF_ONE_NUMBER and len(parts := self._parts_of(first)) == len(call.value):
            return parts
        self._lose(call)
        return []

    def _parts_of(self, tensor: torch.Tensor) -> list[list[Term]]:
        if is_scalar(tensor):
            return [self._terms.get(id(tensor)) or [Term(tensor)]]
        return self._stacks.get(id(tensor), [])

    def _reduce(self, call: Call) -> list[Term]:
        """A mean or a sum of many numbers, which may all have been divided by a count."""
        first, count = call.args[0], _count_of(call)
        is_sum = call.name in _SUMS or call.kwargs.get("reduction") == "sum"
        if (count is None and not is_sum) or not call.value.is_floating_point():
            return []
        total = call.value.to(torch.promote_types(call.value.dtype, torch.float32))
        if count == 0:  # It is NaN. It must still have a backward pass, which other ranks join.
            return [Term(total.nan_to_num(), 0, over_targets=call.name in _OVER_TARGETS)]
        factors = []
        if call.note and call.name in ("sum", "mean"):
            factors = [
                each
                for each in call.note.factors
                if _number(each.value) != 0 or each.operation == "div"
                if not is_scalar(each.given) or id(each.given) in self._reduced
            ]
            divisor = math.prod(map(_divisor_in, factors))
            if not divisor:
                for node in filter(None, call.note.nodes):
                    node.register_hook(_without_nan)
            total = total * divisor if divisor else total.nan_to_num() * 0
        if count is None:
            magnitude = total.detach().abs()
            if call.name == "sum" and not factors:
                magnitude = first.detach().abs().sum()
            term = Term(total, 1, sites=(call.site,), items=first.numel(), magnitude=magnitude)
        else:
            term = Term(total * count, count)
        terms = [replace(term, over_targets=call.name in _OVER_TARGETS)]
        for factor in factors:
            terms = self._apply(terms, factor, call.site)
        return terms

    def _combine(self, operation: str, call: Call) -> list[Term]:
        known = [self._terms.get(id(each), []) for each in call.args]
        terms = [each or [_opaque(value)] for each, value in zip(known, call.values, strict=True)]
        if operation == "neg":
            return _scaled(known[0], -1)
        if operation == "where":
            if len(known) != 3:
                return []
            at = int(getattr(call.args[0], "dtype", None) != torch.bool)  # The method's is second.
            return terms[1 - at] if call.values[at] else terms[2]
        if len(known) != 2 or call.kwargs.keys() - {"alpha"}:
            return []
        if operation == "div":
            if _learns(call.values[1]) and (id(call.args[1]) in self._reduced or not known[0]):
                return []
            factor = Factor("div", call.args[1], call.values[1])
            return self._apply(known[0] or [Term(call.values[0])], factor, call.site)
        if not any(known):
            return []
        if operation == "mul":
            if all(known) and all(map(_learns, call.values)):
                return []
            ranks = [
                (bool(each), _learns(value), any(term.over_targets for term in each))
                for each, value in zip(known, call.values, strict=True)
            ]
            at = ranks.index(max(ranks))
            factor = Factor("mul", call.args[1 - at], call.values[1 - at])
            return self._apply(known[at], factor, call.site)
        first, second = reversed(terms) if operation == "rsub" else terms
        sign = call.kwargs.get("alpha", 1) * (1 if operation == "add" else -1)
        second = second if sign == 1 else _scaled(second, sign)
        return _joined([second, first] if operation == "add" and not known[1] else [first, second])

    def _apply(self, terms: list[Term], factor: Factor, site: Any) -> list[Term]:
        if factor.operation == "div" and isinstance(factor.value, int):
            self._divisors.add(factor.value)
        return [self._apply_to(each, factor, site) for each in terms]

    def _apply_to(self, term: Term, factor: Factor, site: Any) -> Term:
        """A divisor that is the same for every piece of the batch changes no mean's weight."""
        divides, value = factor.operation == "div", factor.value
        if _learns(value) or not (divides or term.sites):
            return _scaled([term], 1 / value if divides else value)[0]
        divisor = _divisor_in(factor)
        if not isinstance(term.total, torch.Tensor):
            return Term(term.total / (divisor or 1))
        if not math.isfinite(divisor):  # As in `logits.sum() * 0`.
            return Term(term.value / divisor)
        if divisor < 0:
            term, divisor = _scaled([term], -1)[0], -divisor
        counted = id(factor.given) in self._reduced
        if (counted or term.sites) and self._stands_for_zero(divisor, term):
            divisor = 0
        elif term.sites and divisor != 1:
            counted = counted or any(math.isclose(divisor, each) for each in self._sums)
        return replace(
            term,
            count=divisor * (1 if term.count is None else term.count),
            sites=(*term.sites, site) if term.sites and not counted else (),
        )

    def _stands_for_zero(self, divisor: float, term: Term) -> bool:
        """As in `total / max(1, count)` or `total / (count + 1e-8)`, with nothing to count."""
        if (divisor != 1 and divisor > 1e-3) or _number(term.total):
            return False
        if term.sites and not term.items and divisor != self._samples:
            return True
        own = sum(each.site == term.sites[0] for each in self._reductions) if term.sites else 0
        return self._sums.count(0) > own

    @functools.cached_property
    def _reductions(self) -> list[Call]:
        calls = [each for each in self._calls.all() if each.name in {"mean", *_SUMS}]
        return [each for each in calls if is_scalar(each.value)]

    @functools.cached_property
    def _sums(self) -> list[float]:
        """Those that the function may have taken out of torch, as with `mask.sum().item()`."""
        return [_number(each.value) for each in self._reductions]


def _joined(parts: list[list[Term]]) -> list[Term]:
    """The sums that a loop has added up are one term, however many they are."""
    terms: list[Term] = []
    for term in (term for part in parts for term in part):
        last = terms[-1] if terms else Term(0)
        alike = (last.sites, last.count, last.scale) == (term.sites, term.count, term.scale)
        if alike and any(term.sites):
            terms[-1] = replace(
                last,
                total=last.total + term.total,
                items=last.items + term.items,
                magnitude=last.magnitude + term.magnitude,
            )
        else:
            terms.append(term)
    return terms


def _divisor_in(factor: Factor) -> float:
    number = _number(factor.value)
    if factor.operation == "div":
        return number
    return 1 / number if number else math.inf


def _without_nan(gradients: Any, _: Any) -> Any:
    return tuple(each if each is None else each.nan_to_num() for each in gradients)


def _opaque(value: Any) -> Term:
    """A tensor of 0, with which a sum begins, is no term of it."""
    return Term(value if _learns(value) or value else 0)


def _learns(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


def _is_zero(total: Any) -> bool:
    return not isinstance(total, torch.Tensor) and total == 0


def _number(value: Any) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def _scaled(terms: list[Term], factor: Any) -> list[Term]:
    number = _number(factor)
    return [replace(each, total=each.total * factor, scale=each.scale * number) for each in terms]


def _count_of(call: Call) -> float | None:
    """What a mean has divided by. torch's losses pass their options by keyword."""
    reduction, first = call.kwargs.get("reduction", "mean"), call.args[0]
    if reduction == "batchmean":
        return len(first)
    if reduction != "mean" or call.kwargs.get("size_average") is False:
        return None
    if call.name not in _OVER_TARGETS:
        return first.numel() if call.name in _OVER_ELEMENTS else None
    targets, weight = call.args[_OVER_TARGETS[call.name]], call.kwargs.get("weight")
    if targets.is_floating_point():  # A probability for each class.
        return float(targets.numel() / targets.shape[min(1, targets.dim() - 1)])
    ignored = call.kwargs.get("ignore_index")
    kept = targets != (-100 if ignored is None else ignored)
    return float(kept.sum() if weight is None else weight[targets[kept].long()].sum())
