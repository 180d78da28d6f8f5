"""Making a transform on an env see what a stored batch will hold."""

import multiprocessing

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import Compose, Transform, TransformedEnv

from trl_explore.transforms.keys import key_parts, require


class ReadsTransitions(Transform):
    """A transform whose step reads the action, and perhaps both observations.

    TorchRL hands ``_step`` the action after all inverse transforms, and the next observation after
    the earlier transforms only. A batch holds the policy's action and the finished observation.
    """

    action_key: NestedKey
    allow_in_workers = False
    _chosen_action: Tensor | None = None

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.__dict__["_chosen_action"] = tensordict.get(self.action_key, None)
        return tensordict

    def _policy_action(self, tensordict: TensorDictBase) -> Tensor:
        if (action := self._chosen_action) is not None:
            self.__dict__["_chosen_action"] = None
        return require(tensordict, self.action_key, self) if action is None else action

    def _check_nothing_later_rewrites(self, *keys: NestedKey) -> None:
        """Call this from ``_reset`` when all envs restart, as they do before the first step."""
        env = self.container
        chain = env.transform if isinstance(env, TransformedEnv) else None
        siblings = list(chain) if isinstance(chain, Compose) else []
        for later in siblings[siblings.index(self) + 1 :] if self in siblings else []:
            rewritten = {key_parts(key) for key in [*later.out_keys, *later.in_keys_inv]}
            if clashes := [key for key in keys if key_parts(key) in rewritten]:
                raise ValueError(
                    f"{type(later).__name__} rewrites {clashes[0]!r}, which "
                    f"{type(self).__name__} reads. Append {type(self).__name__} after it."
                )

    def _check_weights_are_the_learners(self) -> None:
        """Call this from ``_reset``. A worker has a copy, unless the weights' memory is shared."""
        work = getattr(multiprocessing.current_process(), "_target", None)
        is_worker = getattr(work, "__module__", "").startswith("torchrl.")
        is_stale = any(x.requires_grad and not x.is_shared() for x in self.parameters())
        if is_worker and is_stale and not self.allow_in_workers:
            raise RuntimeError(
                f"{type(self).__name__} is in a worker process, where its weights would never "
                "follow the learner's. Append it outside the ParallelEnv, or score the collector's "
                "rollouts. If you send workers its weights, set its `allow_in_workers = True`."
            )

    def _reset_on_native_autoreset(self, *_: TensorDictBase) -> TensorDictBase:
        raise RuntimeError(
            f"{type(self).__name__} needs each episode's last step, which an env with "
            "native_autoreset=True discards. Build the env without that option."
        )
