"""Group relative policy optimisation, for causal language models with Transformers' interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Rollout:
    """A group of completions of one prompt. Its tensors are on the CPU, with a row for each."""

    prompt: list[int]
    tokens: "Tensor"
    mask: "Tensor"
    """False after a completion's stop token."""
    logprobs: "Tensor"
    """Of each token, as it was sampled."""
    temperature: float
    version: int
    """Of the weights that it was sampled from."""
    rewards: "Tensor | None" = None

    def completions(self) -> list[list[int]]:
        return [row[kept].tolist() for row, kept in zip(self.tokens, self.mask, strict=True)]


def sample(
    model: Any,
    prompt: Sequence[int],
    *,
    count: int,
    max_tokens: int,
    seed: int,
    version: int = 0,
    temperature: float = 1.0,
    stop: int | None = None,
) -> Rollout:
    """Samples `count` completions. The same weights and `seed` give the same ones, so a call that
    is tried again on another replica changes nothing."""
    import torch

    if len(prompt) == 0 or count < 1 or max_tokens < 1 or not temperature > 0:
        raise ValueError(
            "sampling needs a prompt, and a count, max_tokens and temperature over 0; they are "
            f"{len(prompt)} tokens, {count}, {max_tokens} and {temperature}"
        )
    prompt = [int(token) for token in prompt]
    device = next(model.parameters()).device
    random = torch.Generator(device).manual_seed(seed)
    latest, cache = torch.tensor([prompt] * count, device=device), None
    running = torch.ones(count, 1, dtype=torch.bool, device=device)
    columns: list[tuple[Tensor, ...]] = []
    with torch.no_grad():
        while len(columns) < max_tokens and running.any():
            output = model(latest, past_key_values=cache, use_cache=True, logits_to_keep=1)
            scores = (output.logits[:, -1].float() / temperature).log_softmax(-1)
            latest, cache = scores.exp().multinomial(1, generator=random), output.past_key_values
            columns.append((latest, running, scores.gather(1, latest)))
            if stop is not None:
                running = running & (latest != stop)
    tokens, mask, logprobs = (torch.cat(each, 1).cpu() for each in zip(*columns, strict=True))
    return Rollout(prompt, tokens, mask, logprobs, temperature, version)


def logprobs_of(model: Any, rollout: Rollout) -> "Tensor":
    """Of the rollout's tokens, under `model`."""
    import torch

    tokens = rollout.tokens.to(next(model.parameters()).device)
    prompts = tokens.new_tensor(rollout.prompt).expand(len(tokens), -1)
    inputs = torch.cat([prompts, tokens[:, :-1]], 1)
    logits = model(inputs, use_cache=False, logits_to_keep=tokens.shape[1]).logits
    scores = (logits.float() / rollout.temperature).log_softmax(-1)
    return scores.gather(2, tokens.unsqueeze(2)).squeeze(2)


def group_advantages(rewards: "Tensor") -> "Tensor":
    """By how many standard deviations each reward beats its group's mean. 0 if all are equal."""
    rewards = rewards.float()
    return (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)


def grpo_loss(
    logprobs: "Tensor",
    rollout: Rollout,
    *,
    clip: float = 0.2,
    reference: "Tensor | None" = None,
    beta: float = 0.04,
) -> "Tensor":
    """The clipped objective, averaged over each completion and then over the group.

    `logprobs` are the present policy's. Given those of a `reference` policy, `beta` times an
    estimate of the KL divergence from it is added."""
    import torch

    rewards = rollout.rewards
    if rewards is None or rewards.shape != rollout.tokens.shape[:1]:
        given = "none" if rewards is None else f"the shape {tuple(rewards.shape)}"
        raise ValueError(f"the rollout needs {len(rollout.tokens)} rewards, and has {given}")
    if not rewards.isfinite().all():
        raise ValueError(f"rewards must be finite, and are {rewards.tolist()}")
    mask = rollout.mask.to(logprobs.device)
    advantages = group_advantages(rewards).to(logprobs.device).unsqueeze(1)
    ratio = ((logprobs - rollout.logprobs.to(logprobs.device)) * mask).exp()
    losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    if reference is not None:
        gap = (reference.detach().to(logprobs.device) - logprobs) * mask
        losses = losses + beta * (gap.exp() - gap - 1)
    return ((losses * mask).sum(1) / mask.sum(1)).mean()
