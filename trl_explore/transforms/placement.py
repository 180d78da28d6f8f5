"""Making a transform on an env see what a stored batch will hold.

TorchRL hands ``_step`` the action after all inverse transforms, and the next observation after the
earlier transforms only. A batch holds the policy's action and the finished observation.
"""

import multiprocessing

from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import Compose, Transform, TransformedEnv

from trl_explore.transforms.keys import key_parts, require


def note_action(transform: Transform, step: TensorDictBase) -> TensorDictBase:
    """Use this as ``_inv_call``."""
    transform.__dict__["_chosen_action"] = step.get(transform.action_key, None)
    return step


def policy_action(transform: Transform, step: TensorDictBase) -> Tensor:
    """Return what :func:`note_action` saw."""
    if (action := transform._chosen_action) is not None:
        transform.__dict__["_chosen_action"] = None
    return require(step, transform.action_key, transform) if action is None else action


def check_nothing_later_rewrites(transform: Transform, *keys: NestedKey) -> None:
    """Call this from ``_reset`` when all envs restart, as they do before the first step."""
    env, name = transform.container, type(transform).__name__
    chain = env.transform if isinstance(env, TransformedEnv) else None
    siblings = list(chain) if isinstance(chain, Compose) else []
    for later in siblings[siblings.index(transform) + 1 :] if transform in siblings else []:
        rewritten = {key_parts(key) for key in [*later.out_keys, *later.in_keys_inv]}
        if clashes := [key for key in keys if key_parts(key) in rewritten]:
            raise ValueError(
                f"{type(later).__name__} rewrites {clashes[0]!r}, which {name} reads. Append "
                f"{name} after it."
            )


def check_weights_are_the_learners(transform: Transform) -> None:
    """Call this from ``_reset``. A worker has a copy, unless the weights' memory is shared."""
    work = getattr(multiprocessing.current_process(), "_target", None)
    is_worker = getattr(work, "__module__", "").startswith("torchrl.")
    is_stale = any(x.requires_grad and not x.is_shared() for x in transform.parameters())
    if is_worker and is_stale and not transform.allow_in_workers:
        raise RuntimeError(
            f"{type(transform).__name__} is in a worker process, where its weights would never "
            "follow the learner's. Append it outside the ParallelEnv, or score the collector's "
            "rollouts. If you send workers its weights, set its `allow_in_workers = True`."
        )


def refuse_native_autoreset(transform: Transform, *_: TensorDictBase) -> TensorDictBase:
    """Use this as ``_reset_on_native_autoreset``."""
    raise RuntimeError(
        f"{type(transform).__name__} needs each episode's last step, which an env with "
        "native_autoreset=True discards. Build the env without that option."
    )


class ReadsTransitions(Transform):
    """A transform whose step reads the action, and perhaps both observations."""

    action_key: NestedKey
    allow_in_workers = False
    _chosen_action: Tensor | None = None
    _inv_call, _reset_on_native_autoreset = note_action, refuse_native_autoreset
