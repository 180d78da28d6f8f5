"""The envs and rollouts that a bonus is checked on."""

import copy
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical
from torchrl.envs import EnvBase, SerialEnv, StepCounter

from trl_explore.envs.tasks.tensor_env import TensorEnv
from trl_explore.transforms import EpisodicReward, IntrinsicReward
from trl_explore.transforms.bonuses.dry_run import dry_run
from trl_explore.transforms.keys import next_key

STEPS, _LONGEST_EPISODE = 24, 9


class NoiseEnv(TensorEnv):
    """Three envs with random observations, some of which repeat, in episodes of random length."""

    def __init__(self) -> None:
        super().__init__(3, Bounded(0.0, 1.0, (4,)), Categorical(3), None, "cpu")

    def _first_states(self) -> dict[str, Tensor]:
        return {"seen": (2 * self._uniform(4)).floor() / 2 + 0.25}

    def _observe(self) -> Tensor:
        return self.states["seen"]

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._advance(tensordict, **self._first_states())
        terminated, truncated = (self._uniform(2) < 0.1).split(1, dim=1)
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        outcome = {"observation": self._observe(), "reward": self._uniform(1), **flags}
        return TensorDict(outcome, self.batch_size)


@dataclass
class Trial:
    kind: type[IntrinsicReward]
    make_env: Callable[[], EnvBase]
    kwargs: dict[str, Any]

    def attach(self, **options: Any) -> tuple[EnvBase, IntrinsicReward]:
        """Return a new env with a new bonus on it. Its statistics stand still unless asked."""
        env = self.make_env()
        if not env.batch_size:
            env.close()
            env = SerialEnv(2, self.make_env)
        env.set_seed(0)
        env = env.append_transform(StepCounter(_LONGEST_EPISODE, step_count_key="checked_steps"))
        options = copy.deepcopy(self.kwargs) | {"update_stats": False} | options
        bonus = self.kind.from_env(env, **options)
        dry_run(bonus, env)
        return env.append_transform(bonus), bonus

    def played(self, **options: Any) -> tuple[IntrinsicReward, TensorDictBase]:
        """Return a new bonus, and ``[B, T]`` steps that it scored on the env, from a reset on."""
        env, bonus = self.attach(**options)
        with closing(env):
            rollout = env.rollout(STEPS, break_when_any_done=False).contiguous()
        if isinstance(bonus, EpisodicReward):
            bonus.clear_lasting_memory()
        return bonus.clone(), rollout


def stored_keys(bonus: IntrinsicReward) -> list[NestedKey]:
    """Return what the bonus wrote on the env, and reads again in a batch."""
    factor = [next_key(bonus.factor_key)] if isinstance(bonus, EpisodicReward) else []
    return [*bonus.state_keys, *factor]


def rescored(bonus: IntrinsicReward, batch: TensorDictBase) -> Tensor:
    unscored = batch.exclude(next_key(bonus.out_key), next_key(bonus.raw_key)).clone()
    return bonus(unscored)[next_key(bonus.out_key)]


def scored_afresh(bonus: IntrinsicReward, episodes: TensorDictBase) -> Tensor:
    """Score rows that begin with episodes, from their transitions alone."""
    twin = bonus.clone()
    twin.start_state = "initial"
    return rescored(twin, episodes.exclude(*stored_keys(bonus)))
