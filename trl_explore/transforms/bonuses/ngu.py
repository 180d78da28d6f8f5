"""The reward of Never Give Up."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from trl_explore.functional.masks import blank
from trl_explore.functional.nested import Observation
from trl_explore.modules.dynamics import InverseModel
from trl_explore.modules.standardizer import RunningMoments
from trl_explore.transforms.bonuses.core import BonusStep, Option
from trl_explore.transforms.bonuses.episodic import EpisodicReward
from trl_explore.transforms.bonuses.memories import (
    MEMORY_OPTIONS,
    NEIGHBOURS,
    EmbeddingMemory,
    embed_both,
)
from trl_explore.transforms.bonuses.rnd import Distillation
from trl_explore.transforms.networks import (
    Sized,
    Sizes,
    embed_fixed,
    embed_transition,
    over_std,
    redrawn,
)
from trl_explore.transforms.normalizers import State

# The paper's: the kernel's width, what counts as the same point, and the similarity that gives 0.
_KERNEL_EPSILON, _CLUSTER_DISTANCE, _PSEUDO_COUNT, _MOST_SIMILAR = 1e-4, 0.008, 1e-3, 8.0


class NGUReward(EpisodicReward):
    """Episodic novelty times a lifelong factor (Badia et al. 2020, arXiv:2002.06038).

    With ``d`` the squared distances to the episode's nearest embeddings, over their running mean,
    the episodic part is ``1 / (sqrt(sum(eps / (max(d - 0.008, 0) + eps))) + 0.001)``. It is
    multiplied by 1 plus RND's standardised error, clipped to ``[1, max_modulation]``.
    ``loss_ngu_inverse`` trains the encoder, and ``loss_ngu_rnd`` the predictor. Replay keeps the
    episodic part, and rescores the other.

    Args:
        encoder: any module that maps ``[N, *observation]`` to ``[N, D]``.
        inverse_model: guesses the action between two embeddings.
        distillation: RND's networks. With None, the bonus is the episodic part alone.
        example: one observation.
        neighbours: how many count, by default 10.
        max_modulation: the largest lifelong factor. With 1, ``from_env`` makes no RND.
        memory_size: the latest steps that each env remembers. By default, a whole episode.
        refresh: how many of them are embedded again for each new step, with the present weights.
        **options: those of :class:`IntrinsicReward`. The default normaliser divides by the spread.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> env = env.append_transform(NGUReward.from_env(env))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    store: EmbeddingMemory
    options: ClassVar = MEMORY_OPTIONS | {
        "neighbours": NEIGHBOURS,
        "max_modulation": Option("ngu's largest lifelong factor; 1: episodic alone", low=1),
    }
    loss_keys: tuple[str, ...] = ("loss_ngu_inverse", "loss_ngu_rnd")
    default_sizes = Sizes()
    outlasts_episodes = False

    def __init__(
        self,
        encoder: nn.Module,
        inverse_model: InverseModel,
        distillation: Distillation | None,
        example: Observation,
        *,
        neighbours: int | None = None,
        max_modulation: float = 5.0,
        memory_size: int | None = None,
        refresh: int = 8,
        **options: Any,
    ) -> None:
        if (neighbours is not None and neighbours < 1) or max_modulation < 1:
            raise ValueError(
                f"neighbours and max_modulation must be at least 1: {neighbours}, {max_modulation}."
            )
        super().__init__(**over_std(options))
        width = inverse_model.embedding_size
        self.encoder, self.store = encoder, EmbeddingMemory(memory_size, width, example, refresh)
        self.inverse_model, self.distillation = inverse_model, distillation
        self.neighbours, self.max_modulation = neighbours or 10, max_modulation
        self.distance_moments, self.error_moments = RunningMoments(0.99), RunningMoments(0.99)
        if distillation is None:
            self.is_factor_alone, self.loss_keys = True, self.loss_keys[:1]

    @classmethod
    def from_sizes(cls, sized: Sized, **options: Any) -> Self:
        """RND's networks are the encoder with new weights."""
        inverse, distillation = InverseModel(sized.width, sized.actions, sized.hidden_size), None
        if options.get("max_modulation") != 1:
            is_trained = any(weight.requires_grad for weight in sized.encoder.parameters())
            own = sized._replace(encoder=redrawn(sized.encoder)) if is_trained else sized
            distillation = Distillation.sized(own, whiten=None)
        return cls(sized.encoder, inverse, distillation, sized.observation.zero(), **options)

    def lasting_memory(self) -> State:
        # Only the clone that acts sees distances, but often another one moves the statistics. This
        # holds their sum and number until it does.
        return {"distances": self.scale.new_zeros(2)}

    def remember(
        self, values: list[Tensor], starts: Tensor | None, valid: Tensor | None, memory: State
    ) -> Tensor:
        self.store.renew(lambda x: embed_fixed(self.encoder, x), values[0], starts, memory)
        apart = self.store.nearest(
            *embed_both(self.encoder, values), starts, memory, count=self.neighbours
        )
        is_real = apart.isfinite() if valid is None else apart.isfinite() & valid.unsqueeze(2)
        if self.update_stats:
            self.distance_moments.update(apart, is_real)
        else:
            memory["distances"].add_(torch.stack([blank(apart, is_real).sum(), is_real.sum()]))
        unit = torch.where(self.distance_moments.mean > 0, self.distance_moments.mean, 1.0).to(
            apart.dtype
        )
        kernel = _KERNEL_EPSILON / ((apart / unit - _CLUSTER_DISTANCE).relu() + _KERNEL_EPSILON)
        similarity = kernel.sum(2).sqrt() + _PSEUDO_COUNT
        return (similarity <= _MOST_SIMILAR) / similarity

    def _error(self, observations: Tensor) -> Tensor:
        assert self.distillation is not None
        prediction, target = self.distillation(observations)
        return (prediction - target).square().mean(-1)

    def observe(self, values: list[Tensor], valid: Tensor | None) -> None:
        super().observe(values, valid)
        total, count = self.lasting["distances"].split(1)
        self.distance_moments.update(total / count.clamp(min=1), count > 0)
        self.lasting["distances"].zero_()
        if self.distillation is not None:
            self.distillation.observe(values[-1], valid)
            with torch.no_grad():
                self.error_moments.update(self._error(values[-1]), valid)

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> State:
        if self.distillation is None:
            return {"error": torch.zeros_like(self.inverse_model.actions(action)[..., 0])}
        return {"error": self._error(next_observation)}

    def training_inputs(self, values: list[Tensor], valid: Tensor) -> State:
        observation, action, next_observation = values
        action = self.inverse_model.actions(action)
        return embed_transition(self.encoder, action, observation, next_observation)

    def step(self, inputs: State, state: State) -> BonusStep:
        error, losses = inputs["error"], {}
        if "before" in inputs:
            missed = self.inverse_model(inputs["before"], inputs["after"], inputs["action"])
            losses = dict(zip(self.loss_keys, (missed, error), strict=False))
        mean, std = self.error_moments.mean.to(error.dtype), self.error_moments.std.to(error.dtype)
        lifelong = (1 + (error.detach() - mean) / (std + 1e-12)).clamp(1, self.max_modulation)
        return BonusStep(self.times_factor(lifelong, inputs), losses, state)
