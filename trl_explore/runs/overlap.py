"""Taking an off-policy learner's updates while its simulator steps."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_explore.runs.compile.accelerator import Accelerator
from trl_explore.runs.errors import SettingError


class Overlap:
    """Put updates off until the next rollout, and take a share of them during each of its steps.

    The simulator stays on the main thread, which may own its renderer. The policy waits for both
    sides, and the shares are fixed. So the results do not depend on which side is faster.

    Args:
        env: one of our batched envs, or such an env with transforms.
        steps: the length of a rollout.
        take: takes this many updates. It is called on a thread of its own.
        accelerator: it will not compile while the simulator steps.
    """

    def __init__(
        self, env: EnvBase, steps: int, take: Callable[[int], None], accelerator: Accelerator
    ) -> None:
        base: Any = getattr(env, "base_env", env)
        if accelerator.device.type != "cpu":
            raise SettingError("On a GPU, set actor.overlap=false: it works while the host steps.")
        if base.steps_in_a_graph:
            raise SettingError(
                "This env is tensor code that runs within the policy's step, so there is no "
                "simulator to overlap with: set actor.overlap=false."
            )
        self._steps, self._take, self._lock = steps, take, accelerator.compiler.lock
        self._owed = self._steps_left = 0
        threads = max(1, torch.get_num_threads() - 1)
        self._learner = ThreadPoolExecutor(1, "learner", torch.set_num_threads, (threads,))
        base.stepper = self._step

    def __call__(self, count: int) -> None:
        self._owed, self._steps_left = self._owed + count, self._steps

    def _step(self, step: Callable[..., TensorDictBase], given: TensorDictBase) -> TensorDictBase:
        share = math.ceil(self._owed / max(1, self._steps_left))
        self._owed, self._steps_left = self._owed - share, self._steps_left - 1
        if not share:
            return _without_torchs_generator(step, given)
        updates = self._learner.submit(self._take, share)
        try:
            with self._lock:
                after = step(given)
        finally:
            wait([updates])
        updates.result()
        return after

    def state_dict(self) -> dict[str, int]:
        return {"owed": self._owed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self(state["owed"])


def _without_torchs_generator(step: Callable, given: TensorDictBase) -> TensorDictBase:
    """The updates draw from it too, and two threads would do so in no fixed order."""
    before = torch.get_rng_state()
    after = step(given)
    if not torch.get_rng_state().equal(before):
        raise SettingError(
            "This env draws from torch's global generator, so a run with actor.overlap=true could "
            "not be repeated: give the env a generator of its own, or set actor.overlap=false."
        )
    return after
