"""The information gain of MaxInfoRL."""

from typing import Any, ClassVar, Self

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.modules import ActionEncoder, default_encoder
from trl_explore.modules.dynamics import MLPEnsemble
from trl_explore.modules.specs import entries_of, is_image_spec
from trl_explore.modules.standardizer import RunningMoments
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.core import BonusStep
from trl_explore.transforms.bonuses.disagreement import DisagreementReward
from trl_explore.transforms.keys import next_key, specs_named_in
from trl_explore.transforms.networks import Sized, Sizes, embed_fixed
from trl_explore.transforms.normalizers import MeanStdNormalizer, State

_VARIANCE_FLOOR = 1e-6
_WIDEST_UNPROJECTED = 256


class MaxInfoReward(IntrinsicReward):
    """Reward what an ensemble would learn from a step (Sukhija et al. 2025, arXiv:2412.12098).

    Each member predicts the change of the observation, and the task's reward, from the observation
    and the action. The raw bonus is ``log(1e-6 + variance across members)``, averaged first within
    each of those two outputs and then between them. Inputs and targets are standardised, and
    ``loss_maxinfo`` is the mean squared error. It has no state.

    With :class:`~trl_explore.objectives.MaxInfoSACLoss` the policy climbs its gradient, and its
    weight tunes itself. Anywhere else it is an ordinary bonus.

    Args:
        encoder: maps ``[N, *observation]`` to ``[N, D]``. It gets no gradient from this bonus.
        ensemble: maps ``D`` plus the action's width to ``D + 1`` values.
        action_encoder: maps actions to float vectors.
        reward_key: the task's reward. With None, the change alone is predicted, as ``D`` values.
        **options: those of :class:`IntrinsicReward`. The default normaliser standardises.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(num_envs=2)
        >>> MaxInfoReward.from_env(env)(env.rollout(5))["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    options: ClassVar = DisagreementReward.options
    loss_keys = ("loss_maxinfo",)
    default_sizes = Sizes()

    def __init__(
        self,
        encoder: nn.Module,
        ensemble: MLPEnsemble,
        action_encoder: ActionEncoder,
        *,
        reward_key: NestedKey | None = "reward",
        **options: Any,
    ) -> None:
        super().__init__(**{"normalizer": MeanStdNormalizer(), **options})
        self.encoder, self.ensemble, self.action_encoder = encoder, ensemble, action_encoder
        self.reward_key, self.width = reward_key, ensemble.out_features - (reward_key is not None)
        self.input_moments = RunningMoments(shape=(ensemble.in_features,))
        self.target_moments = RunningMoments(shape=(ensemble.out_features,))

    @classmethod
    def from_env(cls, env: EnvBase, **options: Any) -> Self:
        """Size the networks from an env's specs.

        Vectors are predicted as they are. Images, and over 256 values, pass a fixed random encoder.
        """
        spec = specs_named_in(env, options)[0]
        has_images = any(map(is_image_spec, entries_of(spec).values()))
        if options.get("encoder") is None and not has_images:
            plain = default_encoder(spec, None)
            options["encoder"] = plain if plain.out_features <= _WIDEST_UNPROJECTED else None
        return super().from_env(env, **{"reward_key": _lone_reward(env), **options})

    @classmethod
    def from_sizes(cls, sized: Sized, *, members: int = 5, **options: Any) -> Self:
        predicts_reward = options.get("reward_key", "reward") is not None
        inputs, outputs = sized.width + sized.actions.out_features, sized.width + predicts_reward
        ensemble = MLPEnsemble(inputs, [sized.hidden_size] * 2, outputs, members)
        return cls(sized.fixed_encoder(), ensemble, sized.actions, **options)

    @property
    def read_keys(self) -> list[NestedKey]:
        reward = [next_key(self.reward_key)] if self.reward_key else []
        return [self.observation_key, self.action_key, next_key(self.observation_key), *reward]

    def _joined(self, observation: Tensor, action: Tensor) -> Tensor:
        action = self.action_encoder(action)
        return torch.cat([embed_fixed(self.encoder, observation, action.shape[:-1]), action], -1)

    def _outcome(self, values: list[Tensor]) -> Tensor:
        leading = self.action_encoder(values[1]).shape[:-1]
        before, after = (embed_fixed(self.encoder, x, leading) for x in (values[0], values[2]))
        return torch.cat([after - before, *(x.to(after.dtype) for x in values[3:])], dim=-1)

    def observe(self, values: list[Tensor], valid: Tensor | None) -> None:
        super().observe(values, valid)
        self.input_moments.update(self._joined(*values[:2]), valid)
        self.target_moments.update(self._outcome(values), valid)

    def encode(self, observation: Tensor, action: Tensor, *_: Tensor) -> State:
        return {"input": self.input_moments.standardize(self._joined(observation, action))}

    def training_inputs(self, values: list[Tensor], valid: Tensor) -> State:
        return {"target": self.target_moments.standardize(self._outcome(values))}

    def step(self, inputs: State, state: State) -> BonusStep:
        predictions, losses = self.ensemble(inputs["input"]), {}
        if "target" in inputs:
            losses["loss_maxinfo"] = (predictions - inputs["target"]).square().mean(2).mean(0)
        return BonusStep(self._gain(predictions.detach()), losses, state)

    def _gain(self, predictions: Tensor) -> Tensor:
        logs = ((predictions - predictions.mean(0)).square().mean(0) + _VARIANCE_FLOOR).log()
        of_change = logs[:, : self.width].mean(1)
        return of_change if self.reward_key is None else (of_change + logs[:, -1]) / 2

    def information(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return the ``[N, 1]`` bonus of ``N`` actions. Its gradient reaches those alone."""
        inputs = self.encode(self.as_seen(self.observation_key, observation), action)["input"]
        raw = self._gain(self.ensemble(inputs, frozen=True)).float().unsqueeze(1)
        if self.normalizer.initial_state():
            raise ValueError("An action that was not taken has no return to normalise it by.")
        return self._scaled(self.normalizer(raw, {}, raw, None, update=False)[0])


def _lone_reward(env: EnvBase) -> NestedKey | None:
    """With a reward for each of several agents, or several kinds, none is predicted by default."""
    rewards = dict(env.full_reward_spec_unbatched.items(True, True))
    return next(iter(rewards)) if [x.shape for x in rewards.values()] == [(1,)] else None
