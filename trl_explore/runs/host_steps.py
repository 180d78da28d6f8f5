"""A simulator that runs in Python, as two operators that a traced step can hold."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from trl_explore.envs.batched import BatchedEnv
from trl_explore.functional.nested import leaves


class HostSteps:
    """Stands in for an env's ``_step`` and ``_restart`` while a step is recorded.

    The program then calls the env between its loops. So the policy, the transforms and the merging
    of resets need no Python, whatever the simulator.
    """

    seen: dict[Any, Tensor]
    after: dict[Any, Tensor]

    def __init__(self, env: BatchedEnv) -> None:
        self.env, self._number = env, next(_numbers)
        seen = env.full_observation_spec.zero()
        self.actions, self.seen = list(env.action_keys), leaves(seen)
        self.after = leaves(
            seen.update(env.full_reward_spec.zero()).update(env.full_done_spec.zero())
        )
        _stand_ins[self._number] = self

    def _step(self, given: TensorDictBase) -> TensorDictBase:
        after = _step(self._number, [given.get(key) for key in self.actions])
        return self._packed(self.after, after)

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        return dict(self._packed(self.seen, _restart(self._number, rows)).items())

    def _packed(self, keys: dict, values: list[Tensor]) -> TensorDictBase:
        entries = dict(zip(keys, values, strict=True))
        return TensorDict(entries, self.env.batch_size, self.env.device)


_numbers = itertools.count()
_stand_ins: weakref.WeakValueDictionary[int, HostSteps] = weakref.WeakValueDictionary()


@torch.library.custom_op("trl_explore::host_step", mutates_args=())
def _step(number: int, actions: Sequence[Tensor]) -> list[Tensor]:
    own = _stand_ins[number]
    # Copies, since the program reuses their memory and an env may keep them.
    given: Any = {key: x.clone() for key, x in zip(own.actions, actions, strict=True)}
    after = leaves(own.env.step_with_notes(given))
    return [after[key] for key in own.after]


@torch.library.custom_op("trl_explore::host_restart", mutates_args=())
def _restart(number: int, rows: Tensor) -> list[Tensor]:
    own = _stand_ins[number]
    fresh = leaves(own.env._restart(rows.clone()))
    return [fresh[key] for key in own.seen]


def _blank(like: Tensor, entries: dict) -> list[Tensor]:
    return [like.new_empty(x.shape, dtype=x.dtype) for x in entries.values()]


_step.register_fake(lambda number, actions: _blank(actions[0], _stand_ins[number].after))
_restart.register_fake(lambda number, rows: _blank(rows, _stand_ins[number].seen))
