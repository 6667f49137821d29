"""Finds the means that a loss is made of, and how many items each is over.

A loss function returns one number. To give the loss of a whole batch from those of its pieces, we
must know that this number is, say, a sum over 37 targets divided by 37.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from viceroy.collectives.compiling import never_compiled

#: By their names in torch. Each has the place of its targets among its arguments.
_OVER_TARGETS = {"cross_entropy": 1, "nll_loss": 1, "linear_cross_entropy": 2}
_OVER_ELEMENTS = {
    *("mean", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}
_UNCHANGED = {"to", "type_as", "float", "double", "clone", "squeeze", "sum", "mean", "nan_to_num"}
_ARITHMETIC = {
    spelling: operation
    for operation, names in {
        "add": ("add", "radd", "iadd"),
        "sub": ("sub", "isub"),
        "mul": ("mul", "rmul", "imul", "multiply"),
        "div": ("div", "idiv", "truediv", "itruediv", "divide", "true_divide"),
        "clamp": ("clamp", "clamp_min", "clip"),
        **{name: (name,) for name in ("neg", "rsub", "where")},
    }.items()
    for name in names
    for spelling in (name, f"{name}_", f"__{name}__")
}
_FOLLOWED = frozenset({*_OVER_TARGETS, *_OVER_ELEMENTS, *_UNCHANGED, *_ARITHMETIC})


@dataclass(frozen=True)
class Term:
    """A part of a loss: `total / count`, or just `total` if it is no mean that we know."""

    total: Any
    count: float | None = None
    #: What the loss function has multiplied the mean by. `total` includes it.
    scale: float = 1.0

    @property
    def value(self) -> Any:
        return self.total / (self.count or 1)


class _Step(NamedTuple):
    """A call that gave one number. The values are copies, which no later call changes in place."""

    name: str
    args: Any
    values: Any
    kwargs: Any
    result: Any
    value: Any


class Means(TorchFunctionMode):  # type: ignore[misc]
    """Watches a loss function. It only takes notes: activation checkpointing repeats the same
    calls without it, and torch.compile must be able to trace it."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[Any] = []
        self._terms: dict[int, list[Term]] = {}
        self._unclamped: dict[int, Any] = {}
        self._divisors: set[int] = set()

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "unflatten":  # Within a mode, Dynamo cannot trace the method.
            return torch.unflatten(*args, **kwargs)
        if name not in _FOLLOWED or not args:
            return func(*args, **kwargs)
        values = args
        if name in _ARITHMETIC and (_is_scalar(args[0]) or not isinstance(args[0], torch.Tensor)):
            values = [each.clone() if _is_scalar(each) else each for each in args]
        result = func(*args, **kwargs)
        if _is_scalar(result):
            self._steps.append((name, args, values, kwargs, result, result.clone()))
        return result

    def terms_of(self, loss: torch.Tensor, samples: int | None) -> list[Term]:
        """They add up to `loss`, but for the NaN of a mean over nothing."""
        for step in _leading_to(loss, self._steps):
            if _ARITHMETIC.get(step.name) == "clamp":
                self._unclamped[id(step.result)] = step.values[0]
            self._terms[id(step.result)] = self._follow(step)
        terms = self._terms.get(id(loss)) or [Term(loss)]
        if samples and self._is_a_loop_over(samples, terms):
            return [Term(loss * samples, samples)]
        terms = [each for each in terms if not _is_zero(each.total)]
        # A call that we do not follow may have changed one of the numbers in place.
        parts = [_number(each.value) for each in terms]
        error = abs(sum(parts) - _number(loss))
        return [Term(loss)] if error > 0.02 * sum(map(abs, parts)) else terms

    def _is_a_loop_over(self, samples: int, terms: list[Term]) -> bool:
        """As `sum(loss_of(each) for each in batch) / len(batch)`, where samples weigh the same."""
        start, *others = terms
        return _is_zero(start.total) and len(others) == samples and samples in self._divisors

    def _follow(self, step: _Step) -> list[Term]:
        """Nothing, if the result is not made of means."""
        if step.name in _ARITHMETIC:
            return self._combine(_ARITHMETIC[step.name], step)
        if step.name in _UNCHANGED and _is_scalar(step.args[0]):
            return self._terms.get(id(step.args[0]), [])
        if (count := _count_of(step)) is None:
            return []
        # The mean of nothing is NaN. It must still have a backward pass, which other ranks join.
        mean = step.value.to(torch.promote_types(step.value.dtype, torch.float32))
        return [Term(mean * count if count else mean.nan_to_num(), count)]

    def _combine(self, operation: str, step: _Step) -> list[Term]:
        known = [self._terms.get(id(each), []) for each in step.args]
        terms = [each or [_opaque(value)] for each, value in zip(known, step.values, strict=True)]
        if operation == "neg":
            return _scaled(known[0], -1)
        if operation == "where" and len(known) == 3:
            return known[1] if step.values[0] else known[2]
        if len(known) != 2 or step.kwargs or operation == "clamp":
            return []
        if operation == "div":
            return self._divide(known[0] or [Term(step.values[0])], step.args[1], step.values[1])
        if not any(known):
            return []
        if operation == "mul":
            if all(known):
                learns = [getattr(each, "requires_grad", False) for each in step.values]
                known = [each if own else [] for each, own in zip(known, learns, strict=True)]
            if all(known):
                return []
            return _scaled(known[0], step.values[1]) + _scaled(known[1], step.values[0])
        if operation == "add":
            return terms[1] + terms[0] if not known[1] else terms[0] + terms[1]
        first, second = terms if operation == "sub" else reversed(terms)
        return first + _scaled(second, -1)

    def _divide(self, terms: list[Term], divisor: Any, value: Any) -> list[Term]:
        """A divisor that is the same for every piece of the batch changes no weight."""
        if getattr(value, "requires_grad", False):
            return []
        number = _number(value)
        if id(divisor) in self._unclamped and not _number(self._unclamped[id(divisor)]):
            number = 0  # As in `total / mask.sum().clamp(min=1)`.
        if not math.isfinite(number):
            return []
        if isinstance(value, int):
            self._divisors.add(value)
        return [
            replace(each, count=number * (1 if each.count is None else each.count))
            if isinstance(each.total, torch.Tensor)
            else Term(each.total / (number or 1))
            for each in terms
        ]


def _leading_to(loss: torch.Tensor, steps: list[Any]) -> list[_Step]:
    needed, found = {id(loss)}, []
    for step in map(_Step._make, reversed(steps)):
        if id(step.result) in needed:
            needed.update(map(id, step.args))
            found.append(step)
    return found[::-1]


def _opaque(value: Any) -> Term:
    """A tensor of 0, with which a sum begins, is no term of it."""
    return Term(value if getattr(value, "requires_grad", False) or value else 0)


def _is_zero(total: Any) -> bool:
    return not isinstance(total, torch.Tensor) and total == 0


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 0


def _number(value: Any) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def _scaled(terms: list[Term], factor: Any) -> list[Term]:
    return [Term(each.total * factor, each.count, each.scale * _number(factor)) for each in terms]


def _count_of(step: _Step) -> float | None:
    """What a mean has divided by. torch's losses pass their options by keyword."""
    reduction, first = step.kwargs.get("reduction", "mean"), step.args[0]
    if reduction == "batchmean":
        return len(first)
    if reduction != "mean" or step.kwargs.get("size_average") is False:
        return None
    if step.name not in _OVER_TARGETS:
        return first.numel() if step.name in _OVER_ELEMENTS else None
    targets, weight = step.args[_OVER_TARGETS[step.name]], step.kwargs.get("weight")
    if targets.is_floating_point():  # A probability for each class.
        return float(targets.numel() / targets.shape[min(1, targets.dim() - 1)])
    ignored = step.kwargs.get("ignore_index")
    kept = targets != (-100 if ignored is None else ignored)
    return float(kept.sum() if weight is None else weight[targets[kept].long()].sum())
