"""Random network distillation."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.data import Composite

from trl_explore.functional.nested import Observation, map_entries
from trl_explore.modules import ConvEncoder, CustomEncoder
from trl_explore.modules.custom_encoder import learning_norms, update_batch_norm
from trl_explore.modules.head import Head
from trl_explore.modules.specs import Path, entries_of, is_image_spec
from trl_explore.modules.standardizer import RunningMoments
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.core import BonusStep, Option
from trl_explore.transforms.keys import next_key
from trl_explore.transforms.networks import (
    FixedTrunk,
    Sized,
    Sizes,
    distance,
    embed,
    embed_fixed,
    over_std,
    redrawn,
)
from trl_explore.transforms.normalizers import State


class Distillation(nn.Module):
    """A fixed random network, and a predictor that learns its outputs.

    Args:
        predictor: maps ``[N, *shape]`` to ``[N, D]``.
        target: likewise. It is frozen.
        shape: the shape of one observation.
        whiten: whether the networks see each entry in running standard deviations from its mean,
            clipped at 5.
        trunk: a fixed network that both read from, if any. ``shape`` is then that of its output.
    """

    def __init__(
        self,
        predictor: nn.Module,
        target: nn.Module,
        shape: Sequence[int],
        *,
        whiten: bool,
        trunk: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.predictor, self.target, self.shape = predictor, target.requires_grad_(False), shape
        self.moments = RunningMoments(shape=shape) if whiten else None
        self.trunk, self.observation_dims = trunk, len(shape)
        # The entries of a composite observation that are whitened.
        self.paths: list[Path] = []
        self.entry_moments: Any = nn.ModuleList()

    @classmethod
    def sized(cls, sized: Sized, *, whiten: bool | None) -> Self:
        """By default, images and float vectors are whitened, and codes are not.

        A :class:`CustomEncoder` is promised images in [0, 1], so by default they stay there. An
        encoder with nothing to train becomes a fixed trunk, under a trained and a random head.
        """
        encoder, spec = sized.encoder, sized.observation
        if not any(weight.requires_grad for weight in encoder.parameters()):
            predictor, target = (Head(sized.width, max(128, sized.width), 64) for _ in range(2))
            whiten, trunk = whiten is not False, FixedTrunk(encoder)
            on_trunk = cls(predictor, target, (sized.width,), whiten=whiten, trunk=trunk)
            on_trunk.observation_dims = len(spec.shape)
            return on_trunk
        if isinstance(spec, Composite):
            return cls._of_entries(encoder, spec, whiten)
        if whiten is None and isinstance(encoder, CustomEncoder) and encoder.sees_images:
            whiten = False
        elif whiten is None:
            whiten = isinstance(encoder, ConvEncoder) or spec.dtype.is_floating_point
        elif whiten and not spec.dtype.is_floating_point and _reads_codes(encoder):
            raise ValueError("whiten=True needs images or floats, but the observations are codes.")
        return cls(encoder, redrawn(encoder), tuple(spec.shape), whiten=whiten)

    @classmethod
    def _of_entries(cls, encoder: nn.Module, spec: Composite, whiten: bool | None) -> Self:
        distillation = cls(encoder, redrawn(encoder), (), whiten=False)
        for path, entry in entries_of(spec).items():
            by_default = not (isinstance(encoder, CustomEncoder) and is_image_spec(entry))
            is_measured = is_image_spec(entry) or entry.dtype.is_floating_point
            if is_measured and (by_default if whiten is None else whiten):
                distillation.paths.append(path)
                distillation.entry_moments.append(RunningMoments(shape=entry.shape))
        return distillation

    def observe(self, observations: Observation, valid: Tensor | None) -> None:
        if self.moments is not None:
            self.moments.update(self._features(observations), valid)
        for path, moments in zip(self.paths, self.entry_moments, strict=True):
            moments.update(observations[path], valid)
        if learning_norms(self.predictor):
            update_batch_norm(self.predictor, self._whitened(observations), valid, len(self.shape))

    def _leading(self, observations: Observation) -> torch.Size:
        return observations.shape[: observations.ndim - self.observation_dims]

    def _features(self, observations: Observation) -> Observation:
        if self.trunk is None:
            return observations
        return embed_fixed(self.trunk, observations, self._leading(observations))

    def _whitened(self, observations: Observation) -> Observation:
        dtype = next((weight.dtype for weight in self.target.parameters()), torch.float32)

        def whiten(values: Tensor, moments: RunningMoments) -> Tensor:
            return moments.standardize(values.to(dtype)).clamp(-5, 5)

        if self.paths:
            observations = map_entries(lambda x: x, observations)  # The batch keeps its own.
        for path, moments in zip(self.paths, self.entry_moments, strict=True):
            observations.set(path, whiten(observations[path], moments))
        return observations if self.moments is None else whiten(observations, self.moments)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prediction and its target, for any leading dimensions."""
        leading = self._leading(observations)
        observations = self._whitened(self._features(observations))
        target = embed_fixed(self.target, observations, leading)
        return embed(self.predictor, observations, leading), target


def _reads_codes(encoder: nn.Module) -> bool:
    return any(getattr(module, "classes", None) for module in encoder.modules())


class RNDReward(IntrinsicReward):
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

    options: ClassVar = {
        "error": Option("the error that is rewarded", choices=("squared", "norm")),
        "whiten": Option("whiten the inputs; null: images and floats"),
    }
    loss_keys = ("loss_rnd",)
    default_sizes = Sizes()

    def __init__(
        self,
        distillation: Distillation,
        *,
        error: Literal["squared", "norm"] = "squared",
        **options: Any,
    ) -> None:
        if error not in ("squared", "norm"):
            raise ValueError(f"error must be 'squared' or 'norm', got {error!r}.")
        super().__init__(**over_std(options))
        self.distillation, self.error = distillation, error

    @classmethod
    def from_sizes(cls, sized: Sized, *, whiten: bool | None = None, **options: Any) -> Self:
        """The target is the encoder with new weights. A frozen encoder is a fixed trunk instead."""
        return cls(Distillation.sized(sized, whiten=whiten), **options)

    def observe(self, values: list[Tensor], valid: Tensor | None) -> None:
        self.distillation.observe(values[-1], valid)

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
