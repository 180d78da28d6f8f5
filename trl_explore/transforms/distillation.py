"""Bonuses from distilling a random network: RND and NovelD."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.modules import ConvEncoder
from trl_explore.transforms.intrinsic import BonusStep, IntrinsicReward
from trl_explore.transforms.keys import next_key
from trl_explore.transforms.networks import (
    Sized,
    distance,
    embed,
    embed_fixed,
    over_std,
    redrawn,
    size_networks,
)
from trl_explore.transforms.normalizers import RunningMoments, State
from trl_explore.transforms.visits import CountsVisits


class Distillation(nn.Module):
    """A fixed random network, and a predictor that learns its outputs.

    Args:
        predictor: maps ``[N, *shape]`` to ``[N, D]``.
        target: likewise. It is frozen.
        shape: the shape of one observation.
        whiten: whether the networks see each entry in running standard deviations from its mean,
            clipped at 5.
    """

    def __init__(
        self, predictor: nn.Module, target: nn.Module, shape: Sequence[int], *, whiten: bool
    ) -> None:
        super().__init__()
        self.predictor, self.target, self.shape = predictor, target.requires_grad_(False), shape
        self.moments = RunningMoments(shape=shape) if whiten else None

    @classmethod
    def sized(cls, sized: Sized, *, whiten: bool | None) -> Self:
        """By default, images and float vectors are whitened, and codes are not."""
        encoder, spec = sized.encoder, sized.observation
        if whiten is None:
            whiten = isinstance(encoder, ConvEncoder) or spec.dtype.is_floating_point
        elif whiten and not spec.dtype.is_floating_point and _reads_codes(encoder):
            raise ValueError("whiten=True needs images or floats, but the observations are codes.")
        return cls(encoder, redrawn(encoder), tuple(spec.shape), whiten=whiten)

    def observe(self, observations: Tensor, valid: Tensor | None) -> None:
        if self.moments is not None:
            self.moments.update(observations, valid)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prediction and its target, for any leading dimensions."""
        leading = observations.shape[: observations.ndim - len(self.shape)]
        if self.moments is not None:
            # An entry that has never varied is left in its own units.
            std = torch.where(self.moments.std > 1e-6, self.moments.std, 1.0).float()
            observations = ((observations.float() - self.moments.mean.float()) / std).clamp(-5, 5)
        target = embed_fixed(self.target, observations, leading)
        return embed(self.predictor, observations, leading), target


def _reads_codes(encoder: nn.Module) -> bool:
    return any(getattr(module, "classes", None) for module in encoder.modules())


class _DistilledReward(IntrinsicReward):
    """A bonus on the error of a :class:`Distillation`."""

    def __init__(self, distillation: Distillation, **options: Any) -> None:
        super().__init__(**over_std(options))
        self.distillation = distillation

    @classmethod
    def from_env(
        cls,
        env: EnvBase,
        *,
        encoder: nn.Module | None = None,
        embedding_size: int = 64,
        hidden_size: int = 128,
        whiten: bool | None = None,
        **options: Any,
    ) -> Self:
        """Size the networks from an env's specs. The target is ``encoder`` with new weights."""
        sized = size_networks(env, encoder, embedding_size, hidden_size, options)
        return cls(Distillation.sized(sized, whiten=whiten), **options)._sized_for(env)

    def observe(self, values: list[Tensor], valid: Tensor | None) -> None:
        self.distillation.observe(values[-1], valid)


class RNDReward(_DistilledReward):
    """Random network distillation (Burda et al. 2019, arXiv:1810.12894).

    The raw bonus is the error in predicting a fixed random network's output for the next
    observation, and ``loss_rnd`` is the same error. It has no state. For the paper's normaliser,
    pass ``normalizer=ReturnNormalizer()``; the default divides by the bonus's own spread.

    Args:
        distillation: the two networks.
        error: the mean ``"squared"`` error, or the Euclidean ``"norm"``.
        **options: those of :class:`IntrinsicReward`.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> RNDReward.from_env(env)(env.rollout(5))["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    def __init__(
        self,
        distillation: Distillation,
        *,
        error: Literal["squared", "norm"] = "squared",
        **options: Any,
    ) -> None:
        if error not in ("squared", "norm"):
            raise ValueError(f"error must be 'squared' or 'norm', got {error!r}.")
        super().__init__(distillation, **options)
        self.error = error

    @property
    def read_keys(self) -> list[NestedKey]:
        return [next_key(self.observation_key)]

    def encode(self, next_observation: Tensor) -> State:
        prediction, target = self.distillation(next_observation)
        if self.error == "norm":
            return {"error": distance(prediction, target)}
        return {"error": (prediction - target).square().mean(-1)}

    def step(self, inputs: State, state: State) -> BonusStep:
        return BonusStep(inputs["error"], {"loss_rnd": inputs["error"]}, state)


class NovelDReward(_DistilledReward, CountsVisits):
    """Pay for stepping from the familiar into the novel (Zhang et al. 2021, NovelD, NeurIPS).

    With ``n`` the Euclidean norm of RND's error, the raw bonus is ``max(n(o') - alpha n(o), 0)``
    on an episode's first visit to ``o'``, and else 0. ``loss_noveld`` is ``n(o')``. Replay keeps
    the first-visit flag as the episodic factor, and rescores the rest.

    Args:
        distillation: the two networks.
        alpha: the share of the previous observation's novelty that is taken off.
        **options: those of :class:`CountsVisits` and :class:`IntrinsicReward`.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> env = env.append_transform(NovelDReward.from_env(env))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    def __init__(self, distillation: Distillation, *, alpha: float = 0.5, **options: Any) -> None:
        super().__init__(distillation, **options)
        self.alpha = alpha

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
        return BonusStep(self._times_factor(gain, inputs), {"loss_noveld": novelty}, state)
