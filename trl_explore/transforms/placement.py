"""Making a transform on an env see what a stored batch will hold.

TorchRL hands ``_step`` the action after all inverse transforms, and the next observation after the
earlier transforms only. A batch holds the policy's action and the finished observation.
"""

import multiprocessing

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import CatTensors, Compose, Transform, TransformedEnv
from torchrl.envs.transforms import (
    BatchSizeTransform,
    ConditionalPolicySwitch,
    ConditionalSkip,
    FrameSkipTransform,
    MultiAction,
    NoopResetEnv,
    RewardSum,
)

from trl_explore.transforms.keys import Keys, key_parts, members, require

# After a transform that reads whole transitions, these take steps of which it sees a part or none.
_STEP_BY_THEMSELVES = (
    FrameSkipTransform,
    NoopResetEnv,
    MultiAction,
    ConditionalPolicySwitch,
    BatchSizeTransform,
)


class ReadsTransitions(Transform):
    """A transform whose step reads the action, and perhaps both observations.

    Attributes:
        allow_in_workers: whether a copy may run in a worker process, because it is sent weights.
    """

    action_key: Keys
    allow_in_workers = False
    _chosen_action: Tensor | None = None

    def _inv_call(self, step: TensorDictBase) -> TensorDictBase:
        is_there = all(step.get(key, None) is not None for key in members(self.action_key))
        action = require(step, self.action_key, self) if is_there else None
        self.__dict__["_chosen_action"] = (
            action.copy() if isinstance(action, TensorDictBase) else action
        )
        return step

    def _policy_action(self, step: TensorDictBase) -> Tensor:
        """Return the action as it was before the inverse transforms."""
        if (action := self._chosen_action) is not None:
            self.__dict__["_chosen_action"] = None
        return require(step, self.action_key, self) if action is None else action

    def _reset_on_native_autoreset(self, *_: TensorDictBase) -> TensorDictBase:
        raise RuntimeError(
            f"{type(self).__name__} needs each episode's last step, which an env with "
            "native_autoreset=True discards. Build the env without that option."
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


def is_on_an_env(transform: Transform) -> bool:
    try:
        return transform.container is not None
    except ValueError:  # TorchRL's answer when it is on a replay buffer.
        return False


def _siblings(transform: Transform) -> list[Transform]:
    """Return all the transforms of its env in order, or nothing if it is on none."""
    env = transform.container if is_on_an_env(transform) else None
    return _flat(env.transform) if isinstance(env, TransformedEnv) else []


def beside_on_a_buffer(transform: Transform) -> list[Transform]:
    """Return all the transforms of its replay buffer, or nothing if it is on none."""
    chain = vars(transform).get("_container")
    chain = chain and chain()  # It is a weak reference.
    return _flat(chain) if isinstance(chain, Compose) and not _siblings(transform) else []


def _flat(chain: Transform) -> list[Transform]:
    return [x for part in chain for x in _flat(part)] if isinstance(chain, Compose) else [chain]


def later_than(transform: Transform) -> list[Transform]:
    siblings = _siblings(transform)
    return siblings[siblings.index(transform) + 1 :] if transform in siblings else []


def is_summed_later(transform: Transform, key: NestedKey) -> bool:
    """Whether a ``RewardSum`` names ``key``, which it must then find among the env's rewards."""
    sums = [x for x in later_than(transform) if isinstance(x, RewardSum)]
    return any(key_parts(key) in map(key_parts, vars(x).get("_in_keys") or ()) for x in sums)


def check_nothing_later_rewrites(transform: Transform, *keys: Keys) -> None:
    """Call this from ``_reset`` when all envs restart, as they do before the first step."""
    name, read = type(transform).__name__, [key_parts(key) for key in members(*keys)]
    for later in later_than(transform):
        written = [key_parts(key) for key in [*later.out_keys, *later.in_keys_inv]]
        if clashes := [x for x in read for y in written if x[: len(y)] == y[: len(x)]]:
            shown = clashes[0] if clashes[0][1:] else clashes[0][0]
            raise ValueError(
                f"{type(later).__name__} rewrites {shown!r}, which {name} reads. Append {name} "
                "after it."
            )


def check_sees_each_step(transform: Transform, *outputs: NestedKey) -> None:
    """Refuse neighbours that change what a step is, or that would show ``outputs`` to a policy."""
    name = type(transform).__name__
    if any(isinstance(x, ConditionalSkip) for x in _siblings(transform)):
        raise ValueError(
            f"ConditionalSkip leaves steps out, which {name} would score as if they were taken. "
            "Skip inside the env, so that each step that it returns is a real one."
        )
    for later in later_than(transform):
        if isinstance(later, _STEP_BY_THEMSELVES):
            raise ValueError(
                f"{type(later).__name__} changes what a step is. Append {name} after it."
            )
        # By default it takes every entry. Nobody would ask for all of these by name.
        joined = (later.in_keys or outputs) if isinstance(later, CatTensors) else ()
        if set(map(key_parts, outputs)) <= set(map(key_parts, joined)):
            raise ValueError(
                f"CatTensors would join {name}'s outputs to the observation. Give it in_keys, or "
                f"append {name} after it."
            )
