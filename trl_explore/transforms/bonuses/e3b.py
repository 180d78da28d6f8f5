"""E3B: elliptical episodic bonuses."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from trl_explore.functional.distances import elliptical_distances
from trl_explore.modules.dynamics import InverseModel
from trl_explore.transforms.bonuses.core import BonusStep, Option
from trl_explore.transforms.bonuses.episodic import EpisodicReward
from trl_explore.transforms.networks import Sized, Sizes, embed_fixed, embed_transition, over_std
from trl_explore.transforms.normalizers import State


class E3BReward(EpisodicReward):
    """Elliptical episodic bonuses (Henaff et al. 2022, arXiv:2210.05805).

    The raw bonus is ``z'^T C^-1 z'``, where ``C = ridge I + sum z' z'^T`` over the episode's
    earlier steps. An episode's first step has none to compare with, and gets nothing.
    ``loss_e3b_inverse`` trains the encoder. Each env's ``C^-1`` is kept in float64, since in
    float32 it drifts until it is no longer positive. Replay keeps the whole raw bonus as the
    episodic factor, so it is not rescored.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``. It runs in eval mode.
        inverse_model: guesses the action between two embeddings.
        ridge: the covariance's diagonal at an episode's start.
        **options: those of :class:`IntrinsicReward`. The default normaliser divides by the spread.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> env = env.append_transform(E3BReward.from_env(env, embedding_size=16))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    options: ClassVar = {"ridge": Option("initial diagonal of the covariance", above=0)}
    loss_keys = ("loss_e3b_inverse",)
    default_sizes = Sizes()
    is_factor_alone = True

    def __init__(
        self, encoder: nn.Module, inverse_model: InverseModel, *, ridge: float = 0.1, **options: Any
    ) -> None:
        if ridge <= 0:
            raise ValueError(f"ridge must be positive, got {ridge}.")
        if {"capacity", "resolution"} & options.keys():
            raise ValueError("E3BReward takes no capacity or resolution.")
        super().__init__(**over_std(options))
        self.encoder, self.inverse_model, self.ridge = encoder, inverse_model, ridge

    @classmethod
    def from_sizes(cls, sized: Sized, **options: Any) -> Self:
        inverse = InverseModel(sized.width, sized.actions, sized.hidden_size)
        return cls(sized.encoder, inverse, **options)

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> State:
        return embed_transition(
            self.encoder, self.inverse_model.actions(action), observation, next_observation
        )

    def initial_memory(self) -> State:
        eye = torch.eye(
            self.inverse_model.embedding_size, dtype=torch.float64, device=self.scale.device
        )
        return {"inverse": eye / self.ridge}

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        embeddings = embed_fixed(self.encoder, values[-1], values[-1].shape[:2])
        is_first = torch.zeros_like(embeddings[..., 0], dtype=torch.bool)
        is_first[:, 0] = (memory["inverse"].diagonal(dim1=1, dim2=2) == 1 / self.ridge).all(1)
        distances = elliptical_distances(memory["inverse"], embeddings, starts, ridge=self.ridge)
        return distances * ~(is_first if starts is None else is_first | starts)

    def step(self, inputs: State, state: State) -> BonusStep:
        error = self.inverse_model(inputs["before"], inputs["after"], inputs["action"])
        reward = self.times_factor(torch.ones_like(error), inputs)
        return BonusStep(reward, {"loss_e3b_inverse": error}, state)
