"""A transformed env without the checks that our envs do not need."""

from tensordict import TensorDictBase
from torchrl.envs import TransformedEnv

from trl_explore.functional.masks import select


class FastTransformedEnv(TransformedEnv):
    """A ``TransformedEnv`` for one of our batched envs, with the same results at less cost.

    At every step and reset, TorchRL allows for missing, misshapen and nested rewards and done
    flags. Our envs always give one flat, complete set.
    """

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if tensordict.get("_step", None) is not None or tensordict.batch_size != self.batch_size:
            return super().step(tensordict)
        given = self.transform.inv(tensordict)
        after = (base := self.base_env)._step(given)
        if base.notebook is not None:
            base.notebook.add()
        # A recurrent policy has already written its next state.
        if (preset := given.get("next", None)) is not None:
            after = preset.copy().update(after)
        return tensordict.set("next", self.transform._step(given, after))

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        done = tensordict.get("done")
        if len(self.reset_keys) > 1 or self.state_keys:
            return super().maybe_reset(tensordict)
        if not self.base_env.on_the_host(done).any():
            return tensordict
        return _merged(tensordict, self._reset(tensordict.empty().set("_reset", done)))

    def masked_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Do as :meth:`maybe_reset` does, in fixed shapes, if the base ``steps_in_a_graph``."""
        asked = tensordict.empty().set("_reset", tensordict.get("done"))
        return _merged(tensordict, self.transform._reset(asked, self.base_env._reset(asked)))


def _merged(ended: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
    rows, merged = ended.get("done").flatten(), ended.copy()
    for key, value in fresh.items(True, True):
        old = ended.get(key, None)
        merged.set(key, value if old is None else select(rows, value, old))
    return merged
