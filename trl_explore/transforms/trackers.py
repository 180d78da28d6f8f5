"""Transforms that keep an agent's own entries up to date on an env."""

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Binary, Composite, Unbounded
from torchrl.envs import Transform

from trl_explore.modules import ActionEncoder, TimedModel
from trl_explore.modules.actions import action_encoder
from trl_explore.transforms.keys import ELAPSED_KEY, next_key, require
from trl_explore.transforms.placement import ReadsTransitions, check_nothing_later_rewrites


class EpisodeStarts(Transform):
    """Write ``"is_init"``, as TorchRL's ``InitTracker`` does, at a fraction of its cost a step.

    It is for envs with one flat done flag, as all of ours have.
    """

    def __init__(self) -> None:
        super().__init__(in_keys=[], out_keys=[])

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict.set("is_init", torch.zeros_like(next_tensordict.get("done")))

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        return reset.set("is_init", torch.ones_like(reset.get("done")))

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec["is_init"] = Binary(1, (*spec.shape, 1), spec.device, torch.bool)
        return spec


class AgentMemory(ReadsTransitions):
    """Give an env the entries that :class:`~trl_explore.modules.RecurrentQActor` reads.

    It writes ``"prev_action"`` (one-hot), ``"prev_reward"`` and ``"recurrent_state"``, all zero at
    an episode's start, and ``"is_init"``. The policy advances the recurrent state by writing
    ``("next", "recurrent_state")``; under any other policy it stays as it is. One transform does
    all of this because each transform adds a fixed cost to every step.

    Args:
        hidden_size: the width of the recurrent state.
        reward_key: the reward that the agent is shown. Append this after whatever writes it.
        action_key: the action taken.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> Labyrinth().append_transform(AgentMemory(16)).rollout(3)["prev_reward"].flatten()
        tensor([ 0., -1., -1.])
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        reward_key: NestedKey = "reward",
        action_key: NestedKey = "action",
    ) -> None:
        super().__init__(in_keys=[], out_keys=[])
        self.hidden_size, self.reward_key, self.action_key = hidden_size, reward_key, action_key
        self._actions: ActionEncoder | None = None

    def _action_encoder(self) -> ActionEncoder:
        if self._actions is None:
            specs = self.parent.full_action_spec_unbatched
            self._actions = action_encoder(require(specs, self.action_key, self)).to(specs.device)
        return self._actions

    def _widths(self) -> dict[str, int]:
        actions = self._action_encoder().out_features
        return {"recurrent_state": self.hidden_size, "prev_action": actions, "prev_reward": 1}

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        reward = require(next_tensordict, self.reward_key, self).float()
        next_tensordict.set("prev_reward", reward)
        action, encoder = self._policy_action(tensordict), self._action_encoder()
        if action.shape != (*tensordict.batch_size, *encoder.shape):
            raise ValueError(
                f"The env takes {list(encoder.shape)} actions, but got {list(action.shape)} "
                f"for {list(tensordict.batch_size)} envs. Check the actor's `one_hot`."
            )
        next_tensordict.set("prev_action", encoder(action))
        if next_tensordict.get("recurrent_state", None) is None:
            next_tensordict.set("recurrent_state", tensordict.get("recurrent_state"))
        return next_tensordict.set("is_init", torch.zeros_like(reward, dtype=torch.bool))

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        if tensordict.get("_reset", None) is None:
            check_nothing_later_rewrites(self, self.action_key)
        envs, device = reset.batch_size, reset.device
        for key, width in self._widths().items():
            reset.set(key, torch.zeros(*envs, width, device=device))
        return reset.set("is_init", torch.ones(*envs, 1, dtype=torch.bool, device=device))

    def transform_observation_spec(self, spec: Composite) -> Composite:
        for key, width in self._widths().items():
            spec[key] = Unbounded((*spec.shape, width), spec.device, torch.float32)
        spec["is_init"] = Binary(1, (*spec.shape, 1), spec.device, torch.bool)
        return spec


class LatentTracker(Transform):
    """Keep a world model's ``"latent"`` up to date on a real env, with the real steps and gaps.

    Each episode begins from the model's first latent. A policy or a planner can then read it.

    Example:
        >>> from trl_explore.envs import WindyGrid
        >>> from trl_explore.modules import LatentODE
        >>> env = WindyGrid(num_envs=2)
        >>> env.append_transform(LatentTracker(LatentODE.from_env(env))).rollout(3)["latent"].shape
        torch.Size([2, 3, 10])
    """

    def __init__(self, model: TimedModel) -> None:
        super().__init__(in_keys=[], out_keys=[])
        self.model = model

    @torch.no_grad()
    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        step = tensordict.select("observation", "action", "latent")
        step.set(next_key(ELAPSED_KEY), require(next_tensordict, ELAPSED_KEY, self))
        return next_tensordict.set("latent", self.model(step)["next", "latent"])

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        latent = self.model.first_latent(reset.batch_size.numel())
        return reset.set("latent", latent.view(*reset.batch_size, -1))

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec["latent"] = Unbounded(
            (*spec.shape, self.model.latent_size), spec.device, torch.float32
        )
        return spec
