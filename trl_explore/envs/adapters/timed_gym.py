"""Gymnasium envs whose steps differ in length."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Unbounded

from trl_explore.envs.adapters.gym_vector import GymVectorEnv
from trl_explore.modules import Rules
from trl_explore.transforms.keys import ELAPSED_KEY


class TimedGymEnv(GymVectorEnv):
    """A :class:`GymVectorEnv` that passes ``info["elapsed"]`` on as ``("next", "elapsed")``.

    Without that entry each step takes 1. Float observations become float32.

    Attributes:
        rules: the ``rules`` attribute of the Gymnasium env or of a wrapper, or None. Imagining and
            planning need them.

    Example:
        >>> TimedGymEnv.from_id("CartPole-v1").rollout(2)["next", "elapsed"].flatten()
        tensor([1., 1.])
    """

    def __init__(self, env: Any, **options: Any) -> None:
        super().__init__(env, **options)
        self._add_observations(**{ELAPSED_KEY: Unbounded(1)})
        if self._dtype.is_floating_point:
            self._dtype, spec = torch.float32, self.full_observation_spec_unbatched["observation"]
            self._add_observations(observation=spec.clone().to(torch.float32))
        if (singles := getattr(env.unwrapped, "envs", None)) is not None:
            from trl_explore.envs.adapters.gym_spaces import ElapsedAsFloat

            singles[:] = map(ElapsedAsFloat, singles)
        try:
            rules = env.unwrapped.get_attr("rules")[0]
        except AttributeError:
            rules = None
        self.rules: Rules | None = rules if isinstance(rules, Rules) else None
        self._episodes, self._steps = np.zeros((2, self.num_envs), dtype=np.int64)

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        return super()._restart(rows) | {ELAPSED_KEY: torch.zeros_like(rows).float().unsqueeze(1)}

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        *outcome, info = self._step_simulators(tensordict)
        elapsed = np.ones(self.num_envs, dtype=np.float32)
        # An env that resets in the same step has moved the entry to "final_info".
        for source in (info, info.get("final_info", {})):
            if ELAPSED_KEY in source:
                elapsed = np.where(
                    source.get(f"_{ELAPSED_KEY}", True), source[ELAPSED_KEY], elapsed
                )
        if len(wrong := np.flatnonzero(~(np.isfinite(elapsed) & (elapsed >= 0)))):
            row = wrong[0]
            raise FloatingPointError(
                f"Env {row}, episode {self._episodes[row]}, step {self._steps[row]}: "
                f"info['elapsed'] is {elapsed[row]}, but it must be finite and not negative."
            )
        done = outcome[2] | outcome[3]
        self._episodes, self._steps = self._episodes + done, (self._steps + 1) * ~done
        return self._pack(*outcome, **{ELAPSED_KEY: elapsed.astype(np.float32)})
