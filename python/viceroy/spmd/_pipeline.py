"""Cuts a model into stages for `pp`, and runs a batch through them on torch's schedules.

Nothing is traced. Every stage runs the model's own `forward`, so that it makes its own masks and
positions. The blocks of earlier stages do nothing, the last of them gives what the previous stage
sent, and the first block of the next stage ends the pass.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from viceroy import _torch
from viceroy._replay.format.tensors import local
from viceroy._torch import pytree
from viceroy.spmd import _balance, _probe
from viceroy.spmd._probe import Probe, Stop
from viceroy.spmd._structure import CannotSplit, Stack, largest, slots_in

type Loss = Callable[[], torch.Tensor]  # Of one microbatch.


@dataclass(frozen=True)
class Plan:
    #: The names of each stage's blocks.
    blocks: list[list[str]]
    #: The stages that hold each parameter, by every name that it has.
    holders: dict[str, tuple[int, ...]]
    #: For each block, how its result is built, and where the activations lie among the leaves.
    results: dict[str, tuple[Any, int]]


def plan(
    model: nn.Module,
    stacks: list[Stack],
    probe: Probe,
    count: int,
    balanced: bool,
    timed_on: DeviceMesh | None,
) -> Plan:
    stack = largest(stacks)
    run = probe.watch(stack.values())
    named = {block: name for name, block in stack.items()}
    names = [named[block] for block in run.calls]
    if idle := [name for name in stack if name not in names]:
        raise CannotSplit(
            f"pp={count} needs each block to be called once in a pass, and {idle[0]} is not: "
            "call each as `x = block(x, ...)`, or use dp and tp"
        )
    calls = dict(zip(names, run.calls.values(), strict=True))
    cuts = [len(names) * stage // count for stage in range(count + 1)]
    if balanced:
        cuts = _balance.choose(model, list(run.calls), probe, count, timed_on)
    blocks = [names[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]
    first = calls[names[0]].input
    for earlier, later in zip(blocks, blocks[1:], strict=False):
        sent = calls[earlier[-1]].output
        if sent is None or sent is not calls[later[0]].input:
            raise CannotSplit(
                f"pp={count} would cut between {earlier[-1]} and {later[0]}, but the second is not "
                "given what the first returns: move what happens between them into the block, "
                "so that the loop is `x = block(x, ...)`"
            )
        if first is None or sent.shape != first.shape:
            raise CannotSplit(
                f"pp={count} needs blocks that keep the shape of their input, and those up to "
                f"{earlier[-1]} do not: use dp and tp"
            )

    in_blocks = set(nn.ModuleList(stack.values()).parameters())
    used = []
    for stage, own in enumerate(blocks):
        result = run.result if stage == count - 1 else calls[own[-1]].result
        entry = [calls[blocks[stage - 1][-1]].node] if stage else []
        _, leaves = _probe.upstream([each.grad_fn for each in _probe.tensors_in(result)], entry)
        held = set(nn.ModuleList(stack[name] for name in own).parameters())
        if foreign := (leaves & in_blocks) - held:
            culprit = [name for name, each in model.named_parameters() if each in foreign][-1]
            raise CannotSplit(
                f"pp={count} passes one tensor from each stage to the next, but what follows "
                f"{blocks[max(stage - 1, 0)][-1]} also depends on {culprit} by another way, such "
                "as a skip connection or an auxiliary loss: use dp and tp"
            )
        used.append(leaves | held)
    everywhere = tuple(range(count))  # For those that only another input would bring into use.
    holders = {
        name: tuple(stage for stage in everywhere if parameter in used[stage]) or everywhere
        for name, parameter in model.named_parameters(remove_duplicate=False)
    }
    results = {name: _shape_of(call.result, call.output) for name, call in calls.items()}
    return Plan(blocks, holders, results)


def _shape_of(result: Any, output: Any) -> tuple[Any, int]:
    leaves, structure = pytree.flatten(result)
    return structure, next((at for at, leaf in enumerate(leaves) if leaf is output), 0)


class _Relay:
    """What a stage and its absent blocks share while a microbatch runs."""

    def __init__(self) -> None:
        self.running = False
        self.measuring = False  # The pass is only to find the shape of the activations.
        self.received: torch.Tensor | None = None


class _Absent(nn.Module):  # type: ignore[misc]
    """In the place of another stage's block. It has that block's attributes, and no weights."""

    def __init__(self, block: nn.Module, result: tuple[Any, int], role: str, relay: _Relay) -> None:
        super().__init__()
        for owner in block.modules():
            _torch.module.parameters_of(owner).update(
                dict.fromkeys(_torch.module.parameters_of(owner))
            )
            _torch.module.buffers_of(owner).update(dict.fromkeys(_torch.module.buffers_of(owner)))
        self.__dict__.update(_block=block, _result=result, _role=role, _relay=relay)

    def __getattr__(self, name: str) -> Any:
        if "_block" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._block, name)

    def extra_repr(self) -> str:
        return f"a {type(self._block).__name__} of another stage"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = _probe.hidden_in(args, kwargs)
        if self._role == "later":
            raise Stop(hidden)
        if self._role == "previous":
            received = self._relay.received
            if received.requires_grad and not torch.is_grad_enabled():
                raise CannotSplit("pp needs checkpoint(block, ..., use_reentrant=False)")
            hidden = received.clone()  # The next block may change it in place.
        structure, at = self._result
        leaves = [hidden if index == at else None for index in range(structure.num_leaves)]
        return pytree.unflatten(leaves, structure)


def _guard(relay: _Relay, model: nn.Module, args: Any) -> None:
    if not relay.running:
        raise RuntimeError(
            f"this rank has one stage of the {type(model).__name__}, so it cannot be called "
            "alone: put the call and the loss in a function, and run that with "
            "viceroy.spmd.forward_backward(model, function, *batch)"
        )


def _measure(relay: _Relay, block: nn.Module, args: Any, kwargs: Any) -> None:
    if relay.measuring:
        raise Stop(_probe.hidden_in(args, kwargs))


def _blank(weight: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return weight.new_zeros(*tokens.shape, weight.shape[1])


class _TorchStage(PipelineStage):  # type: ignore[misc]
    def _post_metadata_inference_cleanup(self) -> None:
        """It is given its shapes, so it infers none. torch's would drop accumulated gradients."""


class Stage(nn.Module):  # type: ignore[misc]
    """This rank's part of the model, as torch's pipelining and the root of FSDP see it."""

    def __init__(self, model: nn.Module, plan: Plan, mesh: DeviceMesh, device: Any) -> None:
        """Takes from `model` what belongs to other stages."""
        super().__init__()
        self.model = model
        self._mesh, self._device, self._index = mesh, device, mesh.get_local_rank()
        self._relay = _Relay()
        self._first = plan.blocks[0][0]
        self._losses: Iterator[Loss] = iter(())
        self._sent_as: torch.dtype | None = None
        self._remove_blocks(plan)
        names = {parameter: name for name, parameter in model.named_parameters()}
        #: The parameters that other stages hold too, and all their holders.
        self.shared = {
            name: holders
            for name in names.values()
            if len(holders := plan.holders[name]) > 1 and self._index in holders
        }
        self.shared = dict(sorted(self.shared.items()))
        for owner, name, parameter in slots_in(model):
            if self._index not in plan.holders[names[parameter]]:
                # What comes before the blocks still runs here, for its shape alone.
                del _torch.module.parameters_of(owner)[name]
                blank = parameter.new_zeros((), device=device).expand(parameter.shape)
                vars(owner)[name] = blank
                if type(owner) is nn.Embedding:
                    owner.forward = functools.partial(_blank, blank)

    def _remove_blocks(self, plan: Plan) -> None:
        for stage, names in enumerate(plan.blocks):
            for name in names if stage != self._index else ():
                role = "later" if stage > self._index else "earlier"
                if stage == self._index - 1 and name == names[-1]:
                    role = "previous"
                block = self.model.get_submodule(name)
                absent = _Absent(block, plan.results[name], role, self._relay)
                self.model.set_submodule(name, absent)

    def install(self) -> None:
        """After FSDP, whose hooks must not run before these."""
        self.model.register_forward_pre_hook(functools.partial(_guard, self._relay))
        self.model.get_submodule(self._first).register_forward_pre_hook(
            functools.partial(_measure, self._relay), prepend=True, with_kwargs=True
        )

    def forward(self, received: torch.Tensor) -> torch.Tensor:
        relay = self._relay
        relay.running, relay.received = True, received
        try:
            return next(self._losses)()
        except Stop as stop:
            return stop.value.to(self._sent_as or stop.value.dtype).contiguous()
        finally:
            relay.running, relay.received = False, None

    def run(self, losses: list[Loss]) -> torch.Tensor:
        """The sum of the losses on the last stage, and 0 on the others."""
        backward, count, stages = torch.is_grad_enabled(), len(losses), self._mesh.size()
        nothing = torch.zeros(count, device=self._device)
        try:
            hidden = self._activations_of(losses[0]).requires_grad_(backward)
            self._losses, self._sent_as = iter(losses), hidden.dtype
            first, last = self._index == 0, self._index == stages - 1
            stage = _TorchStage(
                self,
                self._index,
                stages,
                self._device,
                input_args=nothing[:1] if first else hidden,
                output_args=nothing.new_zeros((), requires_grad=backward) if last else hidden,
                group=self._mesh.get_group(),
            )
            kind = Schedule1F1B if backward and count >= stages else ScheduleGPipe
            schedule = kind(stage, count, loss_fn=lambda loss, _: loss, scale_grads=False)
            found: list[torch.Tensor] = []
            earlier = self._set_shared_gradients_aside()
            run = schedule.step if backward else schedule.eval
            run(*[nothing] * first, target=nothing, losses=found, return_outputs=False)
        except RuntimeError as error:
            if error.__cause__ is None or "failed to run forward" not in str(error):
                raise
            raise error.__cause__ from None  # The user's own, which torch has wrapped.
        finally:
            self._losses, self._sent_as = iter(()), None
        self._sum_shared_gradients(earlier)
        if isinstance(self, FSDPModule):
            self.reshard()
        return sum((each.detach().float() for each in found), nothing[0])

    def _activations_of(self, loss: Loss) -> torch.Tensor:
        """Like those that pass between stages. torch would run the whole model to find out."""
        self._losses, self._relay.measuring = iter([loss]), True
        try:
            with torch.no_grad():
                return torch.empty_like(self(torch.empty(0)))
        finally:
            self._relay.measuring = False
            if isinstance(self, FSDPModule):
                self.reshard()

    def _trained_shared(self) -> dict[str, nn.Parameter]:
        if not torch.is_grad_enabled():
            return {}
        found = {name: self.model.get_parameter(name) for name in self.shared}
        return {name: each for name, each in found.items() if each.requires_grad}

    def _set_shared_gradients_aside(self) -> dict[str, Any]:
        """Those of earlier batches have been summed already."""
        earlier = {}
        for name, parameter in self._trained_shared().items():
            earlier[name], parameter.grad = parameter.grad, None
        return earlier

    def _sum_shared_gradients(self, earlier: dict[str, Any]) -> None:
        for name, parameter in self._trained_shared().items():
            holders = self.shared[name]
            used = torch.tensor([parameter.grad is not None], device=self._device).float()
            if not self._sum(used, holders).item():
                parameter.grad = earlier[name]
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradient = local(parameter.grad)
            gradient.copy_(self._sum(gradient.contiguous(), holders))
            if earlier[name] is not None:
                gradient.add_(local(earlier[name]))

    def _sum(self, own: torch.Tensor, stages: tuple[int, ...]) -> torch.Tensor:
        """Each adds in the same order, so that their copies stay equal to the last bit."""
        parts = {stage: own if stage == self._index else torch.empty_like(own) for stage in stages}
        operations = [
            dist.P2POp(operation, tensor, group=self._mesh.get_group(), group_peer=stage)
            for stage, part in parts.items()
            if stage != self._index
            for operation, tensor in ((dist.isend, own), (dist.irecv, part))
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        return functools.reduce(torch.add, parts.values())
