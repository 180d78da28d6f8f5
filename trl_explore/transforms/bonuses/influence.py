"""Social influence."""

import functools
import math
from typing import Any, ClassVar, Self

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.functional.masks import blank, delay
from trl_explore.functional.statistics import balancing_weights, macro_f1
from trl_explore.modules.actions import CategoricalHeads, Gates, heads_for
from trl_explore.modules.dynamics import OtherAgentModel
from trl_explore.transforms.bonuses.base import IntrinsicReward
from trl_explore.transforms.bonuses.core import BonusStep, Option
from trl_explore.transforms.keys import gates_of, next_key, require, specs_of
from trl_explore.transforms.networks import Sized, Sizes, embed
from trl_explore.transforms.normalizers import State

_MOST_ACTIONS = 2**16
_ROWS_IN_CACHE = 128


class SocialInfluenceReward(IntrinsicReward):
    """Reward changing what a peer does (Jaques et al. 2019, arXiv:1810.08647).

    A model gives ``p(b | u)``, the peer's action during this step if we play ``u``. The raw bonus
    is ``KL(p(. | a) || sum_u pi(u) p(. | u))`` for the action ``a`` taken, with all distinct ``u``
    in one batch. It is 0 on an episode's first step, and where the peer is out of sight. There is
    no default normaliser.

    ``loss_influence`` is the model's cross-entropy on the other steps. ``influence_accuracy`` and
    ``influence_f1`` (macro) are over the same steps and the peer's joint action. The state, which
    replay keeps at each window's start, is the GRU's and both agents' previous actions.

    Args:
        encoder: maps ``[N, *observation]`` to ``[N, D]``.
        model: the model of the other agent.
        heads: the layout of our actions.
        peer_heads: the layout of the peer's.
        balance_classes: weight the loss so that each joint action in a batch counts equally.
        peer_action_key: under ``"next"``, what the peer did during the step.
        visible_key: whether the peer is in sight. None if it always is.
        logits_key: where the policy writes its logits, heads side by side. None compares with a
            uniform policy.
        **options: those of :class:`IntrinsicReward`.

    Example:
        >>> from trl_explore.envs import SocialRoom
        >>> env = SocialRoom(num_envs=2)
        >>> env = env.append_transform(SocialInfluenceReward.from_env(env, logits_key=None))
        >>> env.rollout(5)["next", "intrinsic_reward"].shape
        torch.Size([2, 5, 1])
    """

    options: ClassVar = {"balance_classes": Option("weight the peer's actions equally")}
    loss_keys = ("loss_influence", "influence_accuracy", "influence_f1")
    default_sizes = Sizes(embedding_size=32, hidden_size=32)
    reads_policy = True

    distinct_actions: Tensor

    def __init__(
        self,
        encoder: nn.Module,
        model: OtherAgentModel,
        heads: CategoricalHeads,
        peer_heads: CategoricalHeads,
        *,
        balance_classes: bool = False,
        peer_action_key: NestedKey = "peer_action",
        visible_key: NestedKey | None = "peer_visible",
        logits_key: NestedKey | None = "logits",
        **options: Any,
    ) -> None:
        if math.prod(heads.sizes) > _MOST_ACTIONS:
            raise ValueError(f"Heads of sizes {heads.sizes} give too many actions to try them all.")
        super().__init__(**options)
        self.encoder, self.model, self.heads, self.peer_heads = encoder, model, heads, peer_heads
        self.balance_classes, self.peer_action_key = balance_classes, peer_action_key
        self.visible_key, self.logits_key = visible_key, logits_key
        self.register_buffer("distinct_actions", heads.distinct_actions(), persistent=False)

    @classmethod
    def from_env(cls, env: EnvBase, *, gates: Gates | None = None, **options: Any) -> Self:
        """Size the networks from an env's specs. ``gates`` defaults to ``env.action_gates``."""
        keys = {"peer_action_key": "peer_action", "action_key": "action"} | options
        for key in (keys["peer_action_key"], options.get("visible_key", "peer_visible")):
            if key is not None:
                require(env.full_observation_spec, key, cls)
        peer_spec, own_spec = specs_of(env, keys["peer_action_key"], keys["action_key"])
        heads = heads_for(own_spec, gates or gates_of(env))
        peer_heads = heads_for(peer_spec)
        if not (isinstance(heads, CategoricalHeads) and isinstance(peer_heads, CategoricalHeads)):
            raise ValueError(
                f"Influence tries every action, so {keys['action_key']!r} and "
                f"{keys['peer_action_key']!r} must be discrete."
            )
        return super().from_env(env, heads=heads, peer_heads=peer_heads, **options)

    @classmethod
    def from_sizes(cls, sized: Sized, **options: Any) -> Self:
        heads, peer_heads = options["heads"], options["peer_heads"]
        model = OtherAgentModel(sized.width, heads.in_features, peer_heads.sizes, sized.hidden_size)
        return cls(sized.encoder, model, **options)

    @property
    def read_keys(self) -> list[NestedKey]:
        keys = [self.observation_key, self.action_key, next_key(self.peer_action_key)]
        return keys if self.visible_key is None else [*keys, self.visible_key]

    @property
    def reward_inputs(self) -> dict[str, NestedKey]:
        return {} if self.logits_key is None else {"logits": self.logits_key}

    def initial_state(self) -> State:
        actions = self.heads.in_features + self.peer_heads.in_features
        zeros = self.scale.new_zeros
        return {"state": zeros(self.model.gru.hidden_size), "actions": zeros(actions)}

    def encode(
        self,
        observation: Tensor,
        action: Tensor,
        peer_action: Tensor,
        visible: Tensor | None = None,
    ) -> State:
        peer = self.peer_heads.indices(peer_action).long()
        own, leading = self.heads.effective(self.heads.indices(action)), peer.shape[:-1]
        return {
            "embedding": embed(self.encoder, observation, leading),
            "actions": torch.cat([own, self.peer_heads.effective(peer)], dim=-1),
            "peer": peer,
            "visible": own.new_ones(leading)
            if visible is None
            else visible.reshape(leading).float(),
        }

    def step(self, inputs: State, state: State) -> BonusStep:
        recurrent = self.model.gru(
            self.model.embed(inputs["embedding"], state["actions"]), state["state"]
        )
        return self._judge(inputs, state["actions"], recurrent)

    def scan(self, inputs: State, state: State, starts: Tensor) -> BonusStep:
        previous = blank(delay(inputs["actions"], state["actions"]), ~starts)
        states = self.model.gru.scan(
            self.model.embed(inputs["embedding"], previous), state["state"], starts
        )
        return self._judge(inputs, previous, states)

    def _judge(self, inputs: State, previous: Tensor, state: Tensor) -> BonusStep:
        # There are no previous actions on an episode's first step.
        counted = inputs["visible"] * previous.amax(-1)
        logs = self.model.predict(state, inputs["actions"][..., : self.heads.in_features])
        joint = functools.reduce(lambda a, b: (a.unsqueeze(-1) + b.unsqueeze(-2)).flatten(-2), logs)
        label = torch.zeros_like(inputs["peer"][..., 0])
        for part, size in enumerate(self.peer_heads.sizes):
            label = label * size + inputs["peer"][..., part]
        classes, guess = joint.shape[-1], joint.argmax(-1)
        weight = counted
        if self.balance_classes:
            weight = balancing_weights(label, counted, classes)
            weight = weight * counted.sum() / weight.sum().clamp(min=1)
        metrics = {
            "influence_accuracy": (counted * (guess == label)).sum() / counted.sum().clamp(min=1),
            "influence_f1": macro_f1(guess, label, counted, classes),
        }
        terms = {name: value.expand_as(counted) for name, value in metrics.items()}
        terms["loss_influence"] = -weight * joint.gather(-1, label.unsqueeze(-1)).squeeze(-1)
        reward = torch.zeros_like(counted)
        if self.logits_key is None or "logits" in inputs:
            with torch.no_grad():
                marginal = self._marginal(state, inputs.get("logits")).clamp(min=1e-30).log()
                reward = counted * (joint.exp() * (joint - marginal)).sum(-1).clamp(min=0)
        return BonusStep(reward, terms, {"state": state, "actions": inputs["actions"]})

    def _marginal(self, state: Tensor, logits: Tensor | None) -> Tensor:
        """Return ``sum_u pi(u) p(b | u)`` over the peer's joint actions ``b``."""
        if logits is None:
            logits = state.new_zeros(*state.shape[:-1], self.heads.in_features)
        # A closed head's one-hot is all zero, so its choices are summed out. The floor keeps
        # an action that the policy forbids with -inf from giving 0 * inf.
        logs = torch.cat(self.heads.log_softmax(logits), dim=-1).clamp(min=-1e4).flatten(0, -2)
        states, parts = state.flatten(0, -2), []
        size = len(states) if torch.compiler.is_compiling() or state.is_cuda else _ROWS_IN_CACHE
        for some, their_logs in zip(states.split(size), logs.split(size), strict=True):
            *others, last = self.model.predict_all(some, self.distinct_actions)
            weighted = (their_logs @ self.distinct_actions.T).exp().unsqueeze(1)
            for other in others:
                weighted = (weighted.unsqueeze(2) * other.unsqueeze(1)).flatten(1, 2)
            parts.append((weighted @ last.mT).flatten(1))
        return torch.cat(parts).view(*state.shape[:-1], -1)
