"""PPO's network, and acting with it."""

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_explore.functional.choices import only_legal
from trl_explore.functional.masks import episode_starts
from trl_explore.modules.actions import NEVER, Heads, with_mask_key
from trl_explore.modules.gru import ResetGRU
from trl_explore.modules.head import Head, init_orthogonal, width_of


class ActorCritic(nn.Module):
    """One trunk, recurrent or not, under a policy and one value for each reward stream.

    A recurrent trunk also reads ``"prev_action"`` and ``"recurrent_state"``, which
    :class:`~trl_explore.transforms.AgentMemory` adds to an env. The heads see the GRU's state
    beside the observation's own features, so memory is needed only for what is out of sight.

    Args:
        encoder: maps observations with any leading dimensions to ``encoder.out_features`` floats.
            Its weights are left as they are.
        heads: turns the policy's outputs into actions.
        hidden_size: the width of the GRU, or 0 for none.
        head_size: the width of the hidden layer of the policy and of the values.
        num_values: the reward streams that are valued apart.
        observation_key: where the observation is.
        action_mask_key: where an env marks its legal actions, if it does, with one entry for each
            logit. An illegal action then has no probability.

    Example:
        >>> from trl_explore.modules import FlatEncoder
        >>> from trl_explore.modules.actions import CategoricalHeads
        >>> ActorCritic(FlatEncoder((4,)), CategoricalHeads(3), hidden_size=16).in_keys
        ['observation', 'prev_action', 'recurrent_state']
    """

    def __init__(
        self,
        encoder: nn.Module,
        heads: Heads,
        *,
        hidden_size: int = 128,
        head_size: int = 64,
        num_values: int = 1,
        observation_key: NestedKey = "observation",
        action_mask_key: NestedKey | None = None,
    ) -> None:
        super().__init__()
        features = width_of(encoder)
        self.encoder, self.heads, self.action_mask_key = encoder, heads, action_mask_key
        self.gru = ResetGRU(features + heads.in_features, hidden_size) if hidden_size else None
        self.policy = Head(features + hidden_size, head_size, heads.in_features)
        self.value = Head(features + hidden_size, head_size, num_values)
        self.in_keys = [
            observation_key,
            *(["prev_action", "recurrent_state"] if hidden_size else []),
        ]
        # A small last layer makes the first policy close to uniform.
        for head, last_gain in ((self.policy, 0.01), (self.value, 0.1)):
            init_orthogonal(head[0])
            init_orthogonal(head[-1], last_gain)

    def inputs(self, steps: TensorDictBase) -> list[Tensor]:
        values = [steps.get(key, None) for key in self.in_keys]
        if any(value is None for value in values):
            raise KeyError(
                f"The network reads {self.in_keys}, but was given {list(steps.keys())}. A "
                "recurrent one needs AgentMemory on the env."
            )
        return values

    def step(self, observation: Tensor, *memory: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the features that the heads read, and the GRU's new state."""
        features = self.encoder(observation).relu()
        if self.gru is None:
            return features, None
        state = self.gru(torch.cat([features, memory[0]], dim=-1), memory[1])
        return torch.cat([features, state], dim=-1), state

    def logits(self, features: Tensor, steps: TensorDictBase) -> Tensor:
        """Return the policy's outputs for the features of ``steps``."""
        logits = self.policy(features).float()
        if self.action_mask_key is None:
            return logits
        return only_legal(logits, steps[self.action_mask_key], NEVER)

    def unroll(self, batch: TensorDictBase) -> Tensor:
        """Return the features of ``[B, T]`` steps. Each row begins from its stored state."""
        observation, *memory = self.inputs(batch)
        features = self.encoder(observation).relu()
        if self.gru is None:
            return features
        if batch.ndim != 2:
            raise ValueError(f"A recurrent network needs [B, T] steps, got {list(batch.shape)}.")
        is_init = batch.get("is_init", None)
        starts = episode_starts(
            batch.get(("next", "done")).reshape(batch.shape),
            None if is_init is None else is_init.reshape(batch.shape),
            None,
        )
        states = self.gru.scan(torch.cat([features, memory[0]], dim=-1), memory[1][:, 0], starts)
        return torch.cat([features, states], dim=-1)


class PolicyActor(TensorDictModuleBase):
    """Act with an :class:`ActorCritic`, running its trunk once.

    It writes the action, ``"logits"`` (for continuous actions, the mean), ``"state_value"``,
    ``"action_log_prob"`` with one entry for each head, and if recurrent ``("next",
    "recurrent_state")``.

    Args:
        network: the network, which is shared and not copied.
        greedy: take the likeliest action in place of a sample.
        action_key: where the action goes.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.modules import FlatEncoder
        >>> from trl_explore.modules.actions import CategoricalHeads
        >>> network = ActorCritic(FlatEncoder((4,)), CategoricalHeads(4), hidden_size=0)
        >>> Labyrinth(num_envs=8).rollout(3, PolicyActor(network))["action_log_prob"].shape
        torch.Size([8, 3, 1])
    """

    def __init__(
        self, network: ActorCritic, *, greedy: bool = False, action_key: NestedKey = "action"
    ) -> None:
        super().__init__()
        self.network, self.greedy = network, greedy
        self.in_keys = with_mask_key(network.in_keys, network)
        self.out_keys = [action_key, "action_log_prob", "logits", "state_value"]
        if network.gru is not None:
            self.out_keys.append(("next", "recurrent_state"))

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        network, heads = self.network, self.network.heads
        features, state = network.step(*network.inputs(tensordict))
        logits = network.logits(features, tensordict)
        action = heads.mode(logits) if self.greedy else heads.sample(logits)
        outputs = (action, heads.log_prob(logits, action), logits, network.value(features), state)
        for key, value in zip(self.out_keys, outputs, strict=False):
            tensordict.set(key, value)
        return tensordict
