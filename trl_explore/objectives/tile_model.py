"""The loss of the world model that predicts tiles."""

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from trl_explore.functional.masks import blank
from trl_explore.modules import TileWorldModel
from trl_explore.modules.flat import one_hot_columns
from trl_explore.objectives.common import ReducingLoss, masked_mean
from trl_explore.objectives.dreamer_model import ACCURACIES, DreamerModelLoss, outcome_terms
from trl_explore.transforms.keys import MASK_KEY, next_key, optional_flag, require

STATE_KEY = ("next", "recurrent_state")


class TileModelLoss(ReducingLoss):
    """The cross-entropy of each transition's next tiles, counters, reward and continue flag.

    It reads and writes the keys of :class:`DreamerModelLoss`, but takes the state that a step began
    in from ``("next", "recurrent_state")``, where :class:`DreamerActor` puts it. ``"posterior"``
    has those states. Each step of a ``[B, T]`` batch is learned from alone.

    Args:
        world: is shared and not copied.
        tile_weight: multiplies the tiles' loss. Most of that is chance, such as what scrolls into
            view, so at 1 it hides the rare steps that change a counter.
    """

    _AcceptedKeys = default_keys = DreamerModelLoss.default_keys

    def __init__(self, world: TileWorldModel, *, tile_weight: float = 0.2) -> None:
        super().__init__("mean")
        self.world, self.tile_weight = world, tile_weight

    def _reads(self) -> list[NestedKey]:
        keys, seen = self.tensor_keys, list(self.world.observation_keys.values())
        return [STATE_KEY, keys.action, *map(next_key, (*seen, keys.reward, keys.terminated))]

    def _returns(self) -> list[str]:
        return [*(f"loss_{x}" for x in ("tiles", "counters", "reward", "continue")), *ACCURACIES]

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        world, keys, layout = self.world, self.tensor_keys, self.world.layout
        mask = optional_flag(batch, MASK_KEY)

        def rows(key: NestedKey) -> Tensor:
            return blank(require(batch, key, self), mask).flatten(0, batch.ndim - 1)

        seen = world.observation_keys.values()
        state, after = rows(STATE_KEY), world.observed_in({x: rows(next_key(x)) for x in seen})
        reward, terminated = (rows(next_key(x)).flatten() for x in (keys.reward, keys.terminated))
        valid = torch.ones_like(terminated) if mask is None else mask.flatten()

        context, tiles, counters = world.predict(state, world.encode_action(rows(keys.action)))
        surprises = map(_cross_entropy, tiles, layout.tiles(after).unbind(-1))
        terms, accuracies = outcome_terms(
            world, world.outcome_of(state, context, after), reward.float(), terminated, valid
        )
        terms["loss_tiles"] = self.tile_weight * torch.stack(list(surprises)).sum(0)
        terms["loss_counters"] = _cross_entropy(counters, layout.counters(after))

        whole = torch.stack(list(terms.values())).sum(0).detach().clamp(min=0)
        batch["step_loss"], batch["is_trained"] = whole.view(batch.shape), valid.view(batch.shape)
        posterior = {"state": state, "valid": valid, "terminated": torch.zeros_like(valid)}
        batch["posterior"] = TensorDict(
            {name: x.unflatten(0, batch.shape) for name, x in posterior.items()}, batch.shape
        )
        losses = {name: masked_mean(term, valid) for name, term in terms.items()}
        return TensorDict(losses | accuracies, batch_size=[])


def _cross_entropy(logits: Tensor, ids: Tensor) -> Tensor:
    """Sum over all but the first dimension."""
    chosen = one_hot_columns(ids.unsqueeze(-1), [logits.shape[-1]])
    return -(chosen * logits.log_softmax(-1)).flatten(1).sum(1)
