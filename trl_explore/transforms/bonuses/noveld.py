"""NovelD: the rise in RND's novelty, on first visits."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from trl_explore.transforms.bonuses.core import BonusStep
from trl_explore.transforms.bonuses.episodic import COUNT_OPTIONS, EpisodicReward
from trl_explore.transforms.bonuses.rnd import Distillation, RNDReward
from trl_explore.transforms.networks import Sized, Sizes, distance, over_std
from trl_explore.transforms.normalizers import State


class NovelDReward(EpisodicReward):
    """Reward stepping from the familiar into the novel (Zhang et al. 2021, NovelD, NeurIPS).

    With ``n`` the Euclidean norm of RND's error, the raw bonus is ``max(n(o') - alpha n(o), 0)``
    on an episode's first visit to ``o'``, and else 0. ``loss_noveld`` is ``n(o')``. Replay keeps
    the first-visit flag as the episodic factor, and rescores the rest.

    Args:
        distillation: the two networks.
        alpha: the share of the previous observation's novelty that is taken off.
        **options: those of :class:`EpisodicReward`.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> env = env.append_transform(NovelDReward.from_env(env))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    options: ClassVar = {"whiten": RNDReward.options["whiten"], **COUNT_OPTIONS}
    loss_keys = ("loss_noveld",)
    default_sizes = Sizes()

    def __init__(self, distillation: Distillation, *, alpha: float = 0.5, **options: Any) -> None:
        super().__init__(**over_std(options))
        self.distillation, self.alpha = distillation, alpha

    @classmethod
    def from_sizes(cls, sized: Sized, *, whiten: bool | None = None, **options: Any) -> Self:
        """The target is the encoder with new weights."""
        return cls(Distillation.sized(sized, whiten=whiten), **options)

    def observe(self, values: list[Tensor], valid: Tensor | None) -> None:
        self.distillation.observe(values[-1], valid)

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        return self.earlier_visits(values, starts, memory) == 0

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> State:
        return {"left": observation, "novelty": distance(*self.distillation(next_observation))}

    def step(self, inputs: State, state: State) -> BonusStep:
        gain = novelty = inputs["novelty"]
        if "episodic" in inputs:  # Training alone needs no second pass.
            with torch.no_grad():
                gain = (novelty - self.alpha * distance(*self.distillation(inputs["left"]))).relu()
        return BonusStep(self.times_factor(gain, inputs), {"loss_noveld": novelty}, state)
