"""The transforms that follow a bonus on an env, and what they make of it."""

from typing import TYPE_CHECKING, Any

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.envs import Reward2GoTransform, Transform

from trl_explore.transforms.keys import key_parts, next_key
from trl_explore.transforms.mix import MixRewards
from trl_explore.transforms.placement import beside_on_a_buffer, later_than

if TYPE_CHECKING:
    from trl_explore.transforms.bonuses.base import IntrinsicReward

_DEFAULT_TOTAL = ("next", "total_reward")


class Dependents:
    """What must be computed again when a bonus is. A bonus and its clones share one."""

    def __init__(self) -> None:
        self._mixes: dict[NestedKey, Any] = {}
        self._obstacle: str | None = None

    def note(self, bonus: "IntrinsicReward") -> None:
        """Look at the transforms that follow ``bonus`` on its env."""
        derived = {key_parts(bonus.out_key)}
        for later in later_than(bonus):
            if isinstance(later, MixRewards) and derived & set(map(key_parts, later.in_keys)):
                self._mixes[later.out_keys[0]] = later.clone()
                derived.add(key_parts(later.out_keys[0]))
            elif clashes := derived & _written_by(later):
                self._obstacle = f"{type(later).__name__} rewrites {clashes.pop()} on the env"

    def refresh(self, batch: TensorDictBase, bonus: "IntrinsicReward") -> None:
        """After a batch is rescored, sum its rewards again, or drop a sum that cannot be."""
        if self._obstacle is not None:
            raise ValueError(
                f"{self._obstacle}, so a batch that is scored again would differ from the env's. "
                f"Use the scale and clip of {type(bonus).__name__} or of MixRewards instead."
            )
        derived = {*map(next_key, [bonus.out_key, *self._mixes]), _DEFAULT_TOTAL}
        for other in () if torch.compiler.is_compiling() else beside_on_a_buffer(bonus):
            if isinstance(other, Reward2GoTransform) and derived & set(other.in_keys_inv):
                raise ValueError(
                    "Reward2GoTransform sums the bonus as it is stored, so its sums would be stale "
                    f"beside a fresh one. Take {type(bonus).__name__} off the buffer."
                )
        for key, mix in self._mixes.items():
            if batch.get(next_key(key), None) is not None:
                mix(batch)
        is_unknown = not self._mixes and batch.get(_DEFAULT_TOTAL, None) is not None
        if is_unknown and next_key(bonus.out_key) != _DEFAULT_TOTAL:
            del batch[_DEFAULT_TOTAL]  # Its reader then fails, unless MixRewards comes first.


def _written_by(transform: Transform) -> set[tuple[str, ...]]:
    # Unless it was given, a key would be looked up through the transform's parent.
    return {key_parts(key) for key in vars(transform).get("_out_keys") or ()}
