"""A model on the `meta` device: stand-ins for its trial runs, and values for a rank's shards."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import functional

from viceroy import _torch
from viceroy.spmd._structure import CannotSplit, name_some

type Init = Callable[[nn.Module], object]


def tensors_of(module: nn.Module, recurse: bool = True) -> dict[str, torch.Tensor]:
    """Parameters and buffers, by each name that they have."""
    options = {"recurse": recurse, "remove_duplicate": False}
    return dict(
        itertools.chain(module.named_parameters(**options), module.named_buffers(**options))
    )


def has_meta(model: nn.Module) -> bool:
    return any(each.is_meta for each in tensors_of(model).values())


def check(model: nn.Module) -> None:
    plain = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) and value.is_meta
    ]
    if plain:
        raise CannotSplit(
            f"{name_some(plain)} on the meta device cannot get a value, as it is neither a "
            'parameter nor a buffer: make it with device="cpu"'
        )


@contextlib.contextmanager
def replaced(
    modules: Any, make: Callable[[torch.Tensor], torch.Tensor], only_meta: bool = True
) -> Iterator[None]:
    """Meanwhile the modules' own tensors are what `make` gives. Tied ones stay tied."""
    made: dict[torch.Tensor, torch.Tensor] = {}
    with contextlib.ExitStack() as restore:
        for module in modules:
            for table in (_torch.module.parameters_of(module), _torch.module.buffers_of(module)):
                for name, old in list(table.items()):
                    if old is None or (only_meta and not old.is_meta):
                        continue
                    if old not in made:
                        is_trained = isinstance(old, nn.Parameter)
                        new = make(old)
                        made[old] = nn.Parameter(new, old.requires_grad) if is_trained else new
                    restore.callback(table.__setitem__, name, old)
                    table[name] = made[old]
        yield


class _CheapLinear(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A product with a stand-in would first expand it in memory."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.linear or kwargs or any(args[1].stride()):
            return function(*args, **kwargs or {})
        given, weight, *bias = args
        function(given.to("meta"), weight.to("meta"))  # Checks the shapes, and counts its work.
        product = given.sum(-1, keepdim=True) * weight[:, 0]
        return product if not bias or bias[0] is None else product + bias[0]


@contextlib.contextmanager
def stand_ins(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model runs on the CPU, with matrices that hold one number each."""
    generator = torch.Generator().manual_seed(0)

    def make(like: torch.Tensor) -> torch.Tensor:
        if isinstance(like, nn.Parameter) and like.dim() > 1:
            return torch.full((), 1 / like.shape[-1], dtype=like.dtype).expand(like.shape)
        values = torch.rand(like.shape, generator=generator) + 1
        if not isinstance(like, nn.Parameter) and like.dim():
            values[..., 1::2] = 0  # Whichever a mask means, it then hides no whole row.
        return values.to(like.dtype)

    with replaced(model.modules(), make), _CheapLinear():
        yield


class Values:
    """Initialises an unsplit copy one block at a time, and takes this rank's shards from it.

    Each block has a seed of its own, so the weights do not depend on the mesh."""

    def __init__(
        self, model: nn.Module, blocks: Collection[str], init: Init | None, loaded: Collection[str]
    ) -> None:
        """Before `model` is split. `loaded` names what a checkpoint will give."""
        self._whole, self._init, self._loaded = copy.deepcopy(model), init, loaded
        inside = tuple(f"{name}." for name in blocks)
        #: The tensors that each block, or other module, is the first to hold.
        self._units: dict[str, dict[str, str]] = {}
        self._blocks = blocks
        first_names: dict[torch.Tensor, tuple[str, str]] = {}
        for name, tensor in tensors_of(self._whole).items():
            unit = next((b[:-1] for b in inside if name.startswith(b)), name.rpartition(".")[0])
            unit, inner = first_names.setdefault(tensor, (unit, name.removeprefix(f"{unit}.")))
            self._units.setdefault(unit, {})[name] = inner

    def describe(self) -> str:
        methods = ["reset_parameters", *["_init_weights"] * hasattr(self._whole, "_init_weights")]
        return ", then ".join([*methods, *["init"] * bool(self._init)])

    def fill(self, model: nn.Module, root: nn.Module, device: torch.device, seed: int) -> list[str]:
        """`root` is the model or its stage, on `meta`. Returns the names that got no value."""
        for tensor in set(tensors_of(model).values()):
            if type(tensor) is nn.Parameter and tensor.is_meta:  # `to_empty` would untie it.
                empty = torch.empty_like(tensor, device=device)
                torch.utils.swap_tensors(tensor, nn.Parameter(empty, tensor.requires_grad))
        root.to_empty(device=device)
        own, whole, unset = tensors_of(model), tensors_of(self._whole), []
        for number, (unit, names) in enumerate(self._units.items()):
            if wanted := [name for name in names if name in own and name not in self._loaded]:
                unsplit = {whole[x]: own[x] for x in wanted if not isinstance(own[x], DTensor)}
                with self._initialised(unit, device, seed + number, unsplit) as values:
                    for name in wanted:
                        if names[name] in values:
                            _copy_shard(values[names[name]], own[name])
                        else:
                            unset.append(name)
        return unset

    @contextlib.contextmanager
    def _initialised(
        self, unit: str, device: torch.device, seed: int, unsplit: dict[Any, Any]
    ) -> Iterator[dict[str, Any]]:
        """Gives the unit's tensors that have a value. Those that this rank holds `unsplit` are
        initialised where they are."""
        top, is_block = self._whole.get_submodule(unit), unit in self._blocks
        modules: list[nn.Module] = []
        top.apply(modules.append) if is_block else modules.append(top)
        versions: dict[int, int] = {}

        def make(like: torch.Tensor) -> torch.Tensor:
            if like in unsplit:
                return unsplit[like].detach()
            return torch.empty_like(like, device=device)

        empty = [name for name, each in tensors_of(top, is_block).items() if each.is_meta]
        devices = [device] if device.type == "cuda" else []
        with replaced(modules, make), torch.random.fork_rng(devices), torch.no_grad():
            for each in map(tensors_of(top, is_block).__getitem__, empty):
                each.fill_(torch.nan if each.is_floating_point() else 0)
                versions[id(each)] = _torch.tensor.version(each)
            torch.default_generator.manual_seed(seed)
            if devices:
                torch.cuda.manual_seed(seed)
            steps = [_reset, getattr(self._whole, "_init_weights", None), self._init]
            for step, module in itertools.product(filter(None, steps), modules):
                step(module)

            def is_set(tensor: torch.Tensor) -> bool:
                if tensor.is_floating_point():  # A write through `.data` has no version.
                    return not tensor.sum().isnan() or not tensor.isnan().any()
                is_written = versions.get(id(tensor)) != _torch.tensor.version(tensor)
                return bool(is_written or tensor.any())

            values = {k: each for k, each in tensors_of(top, is_block).items() if is_set(each)}
            yield values
            values.clear()  # Or the caller would still hold this unit while the next is made.


def _reset(module: nn.Module) -> None:
    name = "_reset_parameters" if isinstance(module, nn.MultiheadAttention) else "reset_parameters"
    if reset := getattr(module, name, None):
        reset()


def _copy_shard(whole: torch.Tensor, target: torch.Tensor) -> None:
    if isinstance(target, DTensor):
        mesh, placements = target.device_mesh, target.placements
        whole = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None).to_local()
        target = target.to_local()
    target.copy_(whole)
