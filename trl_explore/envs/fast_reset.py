"""A transformed env that restarts episodes with one mask."""

from tensordict import TensorDictBase
from torchrl.envs import TransformedEnv

from trl_explore.functional.masks import select


class FastResetEnv(TransformedEnv):
    """A ``TransformedEnv`` for one of our batched envs, with the same results at less cost.

    With many envs, some episode ends at nearly every step. TorchRL's partial reset allows for
    nested done flags and checks them each time; our envs have one flat set.
    """

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        done = tensordict.get("done")
        if len(self.reset_keys) > 1 or self.state_keys:
            return super().maybe_reset(tensordict)
        if not done.any():
            return tensordict
        fresh = self._reset(tensordict.empty().set("_reset", done))
        rows, merged = done.flatten(), tensordict.copy()
        for key, value in fresh.items(True, True):
            old = tensordict.get(key, None)
            merged.set(key, value if old is None else select(rows, value, old))
        return merged
