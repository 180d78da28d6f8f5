"""A collector whose policy, env, resets and transforms run as one graph."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import Compose, EnvBase, InitTracker

from trl_explore.envs.batched import FastTransformedEnv
from trl_explore.functional.nested import leaves
from trl_explore.runs.collecting import LeanCollector
from trl_explore.runs.compile.accelerator import Accelerator, Step
from trl_explore.runs.compile.compilers import Outputs
from trl_explore.transforms import IntrinsicReward
from trl_explore.transforms.keys import next_key


@dataclass(frozen=True)
class _Note:
    """Names a step's output that goes to the env's notebook, and not into the rollout."""

    name: str


class GraphCollector(LeanCollector):
    """Collect ``[num_envs, steps]`` rollouts with a policy that ``accelerator`` compiles.

    Where the env ``steps_in_a_graph``, it joins the policy's graph with its transforms and its
    resets. On CUDA, a whole rollout is one CUDA graph. On a CPU, the tracer compiles each step as
    one graph. The transitions are those of a plain collector.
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
        self._compiled_act = accelerator.policy(policy)
        super().__init__(env, self._compiled_act, steps, total_frames)
        self._act, self._accelerator, self._steps = policy, accelerator, steps
        self._base: Any = getattr(env, "base_env", env)
        self._env_compiles = _compiles(env)
        self._keys: list[NestedKey] = [*env.observation_keys, *env.done_keys]
        self._later_keys = list(map(next_key, self._keys))
        self._compiled_step = accelerator.function(self._step_in_a_graph)
        self._captured_steps = accelerator.captured(self._steps_from)

    @property
    def uses_the_graph(self) -> bool:
        accelerator = self._accelerator
        may_trace = accelerator.compiler.name == "traced" and not accelerator.is_warming_up
        is_worthwhile = accelerator.cuda_graphs or (may_trace and self.env.device.type == "cpu")
        return is_worthwhile and self._env_compiles

    def _packed(self, values: Sequence[Tensor]) -> TensorDictBase:
        entries = dict(zip(self._keys, values, strict=True))
        return TensorDict(entries, self.env.batch_size, self.env.device)

    def _step(self, policy: Step, values: Sequence[Tensor]) -> Outputs:
        """Return what a step adds to its first entries, the env's notes, and the next entries."""
        notebook, self._base.notebook = self._base.notebook, None
        try:
            step = leaves(self.env.step(policy(self._packed(values))))
        finally:
            self._base.notebook = notebook
        notes = {} if notebook is None else notebook.read()
        fresh = self.env.masked_reset(self._packed([step[key] for key in self._later_keys]))
        added = {key: x for key, x in step.items() if key not in self._keys}
        carried = {place: fresh.get(key) for place, key in enumerate(self._keys)}
        return added | {_Note(name): x for name, x in notes.items()} | carried

    def _step_in_a_graph(self, *values: Tensor) -> Outputs:
        return self._step(self._act, values)

    def _steps_from(self, *arguments: Any) -> Outputs:
        """Return a rollout's columns and notes, and by their numbers the entries that follow."""
        values, is_captured, steps = arguments[:-1], arguments[-1], []
        for _ in range(self._steps):
            if is_captured:
                step = self._step(self._compiled_act, values)
            else:
                with self._base.supplied_for(1):
                    step = self._compiled_step(*values)
            steps.append(dict(zip(self._keys, values, strict=True)) | step)
            values = tuple(steps[-1].pop(place) for place in range(len(values)))
        columns = {key: torch.stack([step[key] for step in steps], 1) for key in steps[0]}
        return columns | dict(enumerate(values))

    @torch.no_grad()
    def rollout(self) -> TensorDictBase:
        if not self.uses_the_graph:
            return super().rollout()
        is_captured = self._accelerator.cuda_graphs
        with self._base.supplied_for(self._steps) if is_captured else nullcontext():
            columns = self._captured_steps(*map(self._carrier.get, self._keys), is_captured)
        self._carrier = self._packed([columns.pop(place) for place in range(len(self._keys))])
        notes = {key.name: columns.pop(key) for key in list(columns) if isinstance(key, _Note)}
        if notes:
            self._base.notebook.add_rollout(notes)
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
