"""A collector whose policy, env and transforms take each step in one compiled graph."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import Compose, EnvBase, InitTracker

from trl_explore.envs.fast_transformed import FastTransformedEnv
from trl_explore.functional.nested import leaves
from trl_explore.runs.collecting import LeanCollector
from trl_explore.runs.compile.accelerator import Accelerator
from trl_explore.transforms import IntrinsicReward
from trl_explore.transforms.keys import next_key


@dataclass(frozen=True)
class _Note:
    """Names a step's output that goes to the env's notebook, and not into the rollout."""

    name: str


class GraphCollector(LeanCollector):
    """Collect ``[num_envs, steps]`` rollouts with a policy that ``accelerator`` compiles.

    Where the env ``steps_in_a_graph`` and the tracer is in use, the env and its transforms join the
    policy's graph. The transitions are those of a plain collector.
    """

    _carrier: TensorDictBase

    def __init__(
        self,
        env: EnvBase,
        policy: TensorDictModuleBase,
        accelerator: Accelerator,
        steps: int,
        total_frames: int | None = None,
    ) -> None:
        super().__init__(env, accelerator.policy(policy), steps, total_frames)
        self._act, self._accelerator, self._steps = policy, accelerator, steps
        self._base: Any = getattr(env, "base_env", env)
        self._env_compiles = _compiles(env)
        self._keys: list[NestedKey] = [*env.observation_keys, *env.done_keys]
        self._compiled_step = accelerator.function(self._step)

    @property
    def uses_the_graph(self) -> bool:
        accelerator = self._accelerator
        may_trace = accelerator.compiler.name == "traced" and not accelerator.is_warming_up
        return may_trace and self.env.device.type == "cpu" and self._env_compiles

    def _packed(self, values: list[Tensor] | tuple[Tensor, ...]) -> TensorDictBase:
        entries = dict(zip(self._keys, values, strict=True))
        return TensorDict(entries, self.env.batch_size, self.env.device)

    def _step(self, *values: Tensor) -> dict[Any, Tensor]:
        """Return what a step adds to the entries that it is given, and the env's notes."""
        notebook, self._base.notebook = self._base.notebook, None
        try:
            step = self.env.step(self._act(self._packed(values)))
        finally:
            self._base.notebook = notebook
        notes = {} if notebook is None else notebook.read()
        added = {key: x for key, x in leaves(step).items() if key not in self._keys}
        return added | {_Note(name): x for name, x in notes.items()}

    @torch.no_grad()
    def rollout(self) -> TensorDictBase:
        if not self.uses_the_graph:
            return super().rollout()
        values = [self._carrier.get(key) for key in self._keys]
        later_keys, steps = list(map(next_key, self._keys)), []
        for _ in range(self._steps):
            with self._base.drawn_ahead():
                step = self._compiled_step(*values)
            steps.append(dict(zip(self._keys, values, strict=True)) | step)
            values = [step[key] for key in later_keys]
            if step["next", "done"].any():
                fresh = self.env.maybe_reset(self._packed(values))
                values = [fresh.get(key) for key in self._keys]
        self._carrier = self._packed(values)
        if notes := [key for key in steps[0] if isinstance(key, _Note)]:
            for step in steps:
                self._base.notebook.add({key.name: step.pop(key) for key in notes})
        columns = {key: torch.stack([step[key] for step in steps], 1) for key in steps[0]}
        shape = [*self.env.batch_size, self._steps]
        return TensorDict(columns, shape, self.env.device, names=[None, "time"])


def _compiles(env: EnvBase) -> bool:
    """Other people's envs and transforms may keep Python state, which a graph would freeze."""
    if not isinstance(env, FastTransformedEnv) or env.state_keys:
        return False
    transforms = env.transform if isinstance(env.transform, Compose) else [env.transform]
    others = [x for x in transforms if not isinstance(x, IntrinsicReward | InitTracker)]
    is_ours = all(type(x).__module__.startswith("trl_explore.") for x in (env.base_env, *others))
    return is_ours and env.base_env.steps_in_a_graph
