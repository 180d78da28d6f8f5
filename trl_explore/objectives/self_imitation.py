"""Keeping the stretches of play that went best, so that PPO learns from them again."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_explore.functional.nested import leaves
from trl_explore.modules import ActorCritic
from trl_explore.objectives.ppo import IMITATED_KEY


class SelfImitation:
    """Add to each rollout the few earlier rows that most exceeded the critic's expectation.

    PPO's clipping lets one lucky step raise an action's probability by a fifth at most, so a
    discovery that is made once in a thousand episodes is lost. A kept row is valued again by the
    present network, and is trained on until the critic expects it or better rows replace it.
    :class:`~trl_explore.objectives.MultiHeadPPOLoss` ignores its negative advantages, as in
    self-imitation learning (Oh et al. 2018, arXiv:1806.05635). The gradient is therefore biased
    towards luck. The rows keep the bonus that they first earned.

    Args:
        network: the network, which is shared and not copied.
        rows: how many rows are kept. Each is one env's part of a rollout.
        chunk_steps: the length of the chunks that the loss unrolls.
        decay: a row's rank is its mean squared positive advantage, times this for each rollout
            that it has been kept. Without it, luck that cannot be repeated would stay for good.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> from trl_explore.modules import FlatEncoder, PolicyActor
        >>> from trl_explore.modules.actions import CategoricalHeads
        >>> from trl_explore.objectives import RewardStream, StreamGAE
        >>> network = ActorCritic(FlatEncoder((4,)), CategoricalHeads(4), hidden_size=0)
        >>> rollout = Labyrinth(num_envs=8).rollout(4, PolicyActor(network))
        >>> imitation = SelfImitation(network, rows=2, chunk_steps=4)
        >>> batch = StreamGAE(network, [RewardStream()])(imitation.extended(rollout))
        >>> imitation.keep_best(batch)
        >>> batch.batch_size
        torch.Size([10, 4])
    """

    def __init__(
        self, network: ActorCritic, *, rows: int, chunk_steps: int, decay: float = 0.97
    ) -> None:
        if rows < 1 or not 0 < decay <= 1:
            raise ValueError(f"Expected rows >= 1 and decay in (0, 1], got {rows=}, {decay=}.")
        self.network, self.rows, self.chunk_steps, self.decay = network, rows, chunk_steps, decay
        self._kept: dict[Any, Tensor] = {}
        self._weights = torch.zeros(rows)  # The first rows are copies, and must not be kept twice.

    @torch.no_grad()
    def extended(self, rollout: TensorDictBase) -> TensorDictBase:
        """Return ``[num_envs, T]`` steps, followed by the kept rows as if they were just played.

        Until any are kept, the rollout's first rows stand in, so that the shape never changes.
        """
        if len(rollout) < self.rows:
            raise ValueError(f"Cannot keep {self.rows} rows of a rollout that has {len(rollout)}.")
        fresh, network = leaves(rollout), self.network
        device = fresh["action"].device
        values = {key: self._kept.get(key, x[: self.rows]).to(device) for key, x in fresh.items()}
        kept = TensorDict(values, [self.rows, rollout.shape[1]])
        chunks = kept.reshape(-1, self.chunk_steps)
        features = network.unroll(chunks)
        log_prob = network.heads.log_prob(network.logits(features, chunks), chunks["action"])
        for key, x in {"action_log_prob": log_prob, "state_value": network.value(features)}.items():
            values[key] = x.reshape_as(values[key]).to(values[key].dtype)
        joined = {key: torch.cat([x, values[key]]) for key, x in fresh.items()}
        batch = TensorDict(joined, joined["action"].shape[:2], rollout.device)
        is_kept = torch.arange(len(batch), device=device) >= len(rollout)
        return batch.set(IMITATED_KEY, is_kept.view(-1, 1, 1).repeat(1, rollout.shape[1], 1))

    def keep_best(self, batch: TensorDictBase) -> None:
        """Choose the next rows from what :meth:`extended` returned, once it has advantages."""
        surprise = batch["advantage"].clamp(min=0).square().mean((1, 2))
        weights = torch.ones_like(surprise)
        weights[-self.rows :] = self._weights.to(weights.device) * self.decay
        best = (surprise * weights).topk(self.rows).indices
        self._kept = {key: x.index_select(0, best) for key, x in leaves(batch).items()}
        self._weights = weights[best]

    def state_dict(self) -> dict[str, Any]:
        return {"kept": TensorDict(self._kept).to_dict(), "weights": self._weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept, self._weights = leaves(TensorDict(state["kept"])), state["weights"]
