"""The parts of a reinforcement-learning loop for language models. It needs torch."""

from viceroy.rl._buffer import ReplayBuffer
from viceroy.rl._grpo import Rollout, group_advantages, grpo_loss, logprobs_of, sample
from viceroy.rl._weights import StaleWeightsError, WeightPublisher, Weights

__all__ = [
    "ReplayBuffer",
    "Rollout",
    "StaleWeightsError",
    "WeightPublisher",
    "Weights",
    "group_advantages",
    "grpo_loss",
    "logprobs_of",
    "sample",
]
