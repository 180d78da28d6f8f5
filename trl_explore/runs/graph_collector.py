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
from trl_explore.runs.host_steps import HostSteps
from trl_explore.transforms import IntrinsicReward
from trl_explore.transforms.keys import next_key


@dataclass(frozen=True)
class _Note:
    """Names a step's output that goes to the env's notebook, and not into the rollout."""

    name: str


class GraphCollector(LeanCollector):
    """Collect ``[num_envs, steps]`` rollouts with a policy that ``accelerator`` compiles.

    On a CPU, the tracer compiles each step as one graph of the policy, the env and its transforms,
    and the resets as another. A simulator that needs Python is called from within those. On CUDA, a
    whole rollout is one CUDA graph if the env ``steps_in_a_graph``. The transitions are those of a
    plain collector.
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
        self._accelerator, self._steps = accelerator, steps
        self._base: Any = getattr(env, "base_env", env)
        self._env_compiles = _compiles(env)
        is_on_the_host = self._env_compiles and not self._base.steps_in_a_graph
        self._host = HostSteps(self._base) if is_on_the_host else None
        self._keys: list[NestedKey] = [*env.observation_keys, *env.done_keys]
        self._later_keys = list(map(next_key, self._keys))
        self._done_place = self._keys.index("done")
        self._compiled_step = accelerator.function(lambda *values: self._step(policy, values))
        self._compiled_reset = accelerator.function(self._reset_ended, "the resets")
        self._captured_steps = accelerator.captured(self._steps_from)

    @property
    def uses_the_graph(self) -> bool:
        accelerator = self._accelerator
        may_trace = accelerator.compiler.name == "traced" and not accelerator.is_warming_up
        is_worthwhile = self._host is None if accelerator.cuda_graphs else may_trace
        return is_worthwhile and self._env_compiles

    def _packed(self, values: Sequence[Tensor]) -> TensorDictBase:
        entries = dict(zip(self._keys, values, strict=True))
        return TensorDict(entries, self.env.batch_size, self.env.device)

    def _step(self, policy: Step, values: Sequence[Tensor]) -> Outputs:
        """Return what a step adds to its first entries, and the env's notes."""
        base, given = self._base, policy(self._packed(values))
        step = leaves(self.env.step_through((self._host or base)._step, given))
        notes = {} if self._host or base.notebook is None else base.notebook.read()
        added = {key: x for key, x in step.items() if key not in self._keys}
        return added | {_Note(name): x for name, x in notes.items()}

    def _reset_ended(self, *values: Tensor) -> Outputs:
        fresh = self.env.masked_reset(self._packed(values), (self._host or self._base)._restart)
        return {key: fresh.get(key) for key in self._keys}

    def _steps_from(self, *arguments: Any) -> Outputs:
        """Return a rollout's columns and notes, and by their numbers the entries that follow."""
        values, is_captured, steps = list(arguments[:-1]), arguments[-1], []
        for _ in range(self._steps):
            with nullcontext() if is_captured or self._host else self._base.supplied_for(1):
                if is_captured:
                    step = self._step(self._compiled_act, values)
                else:
                    step = self._compiled_step(*values)
                steps.append(dict(zip(self._keys, values, strict=True)) | step)
                values = [step[key] for key in self._later_keys]
                if is_captured:
                    values = [*self._reset_ended(*values).values()]
                elif values[self._done_place].numpy().any():
                    values = [*self._compiled_reset(*values).values()]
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
    return all(type(x).__module__.startswith("trl_explore.") for x in (env.base_env, *others))
