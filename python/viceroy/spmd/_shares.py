"""Gives the activations that `tp` has split random numbers of their own.

The ranks of `tp` have one random state, so that they drop out the same entries of what they all
hold. A rank's share is marked by its type, which what is computed from it inherits. A random
operator on a share takes one number from the common state, and draws from a seed made of that and
the rank. So nothing is kept between operators, and activation checkpointing, which restores the
common state, repeats the masks wherever it cuts.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import get_default_nowrap_functions

from viceroy import _torch
from viceroy._torch import never_compiled

_OPERATORS = (_torch.dispatcher.Overload, _torch.dispatcher.OverloadPacket)
_DROPOUT = frozenset(
    f"{kind}{end}"
    for kind in ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")
    for end in ("", "_", "1d", "2d", "3d")
)
_RANDOM = _DROPOUT | {
    *("rand_like", "randn_like", "randint_like", "native_dropout", "gumbel_softmax", "rrelu"),
    *("bernoulli", "binomial", "multinomial", "normal", "poisson", "scaled_dot_product_attention"),
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_"),
    *("rrelu_", "uniform_"),
}
#: These take no more than a dtype or a shape from their other arguments.
_OF_THE_FIRST = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_AS_THEY_ARE = get_default_nowrap_functions()


def _uncompiled[F: Callable[..., Any]](function: F) -> F:
    why = "under tp, dropout between two split layers needs a generator for each rank"
    return torch.compiler.disable(function, reason=why)  # type: ignore[no-any-return]


class Share(torch.Tensor):  # type: ignore[misc]
    """Activations of which each rank of `tp` has another part."""

    @staticmethod
    def next_seed() -> int:
        return int(torch.randint(1 << 62, (), device="cpu")) + int(dist.get_rank())

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with _torch.dispatcher.without_subclass_functions():
            if _may_draw(func, name, args, kwargs):
                result = with_rank_generator(cls, func, *args, **kwargs)
            else:
                result = func(*args, **kwargs)
            if func in _AS_THEY_ARE or (name in _OF_THE_FIRST and not isinstance(args[0], cls)):
                return result
            return _marked(result, cls)


@_uncompiled
def as_share(tensor: torch.Tensor) -> Any:
    # Dynamo gets attributes of a subclass wrong, so it must leave code that has a share uncompiled.
    # Its settings are those of a context, and each actor has its own.
    _torch.never_trace_tensors_of(Share)
    return tensor.as_subclass(Share)


@_uncompiled
def as_plain(tensor: torch.Tensor) -> Any:
    return tensor.as_subclass(torch.Tensor)


def rates_in(owner: nn.Module) -> list[tuple[nn.Module, str]]:
    """The attributes that look like rates of dropout."""
    return [
        (module, name)
        for module in owner.modules()
        for name, value in vars(module).items()
        if type(value) in (int, float) and (name == "p" or "drop" in name)
    ]


def _marked(value: Any, kind: type[Share]) -> Any:
    if type(value) is torch.Tensor:
        return value.as_subclass(kind)
    if isinstance(value, tuple | list) and any(type(each) is torch.Tensor for each in value):
        return type(value)([_marked(each, kind) for each in value])
    return value


def _may_draw(func: Any, name: str, args: Any, kwargs: Any) -> bool:
    if name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if name in _DROPOUT:
        return bool(kwargs.get("p", True) and kwargs.get("training", True))
    # An operator of another library, such as a fused attention, may have dropout inside.
    return name in _RANDOM or isinstance(func, _OPERATORS)


@_uncompiled
def with_rank_generator(
    kind: type[Share], func: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `func` with the generator of its tensors' device seeded for this rank."""
    seed, generator = kind.next_seed(), torch.default_generator
    for each in (*args, *kwargs.values()):
        if isinstance(each, torch.Tensor) and each.is_cuda:
            generator = torch.cuda.default_generators[each.device.index]
    common = generator.get_state()
    generator.manual_seed(seed)
    try:
        return func(*args, **kwargs)
    finally:
        generator.set_state(common)
