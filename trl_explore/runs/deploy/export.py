"""Writing an agent's step as a ``.pt2`` or ``.onnx`` graph, whose state is passed in and out."""

import importlib.util
import io
import logging
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.export import ExportedProgram

from trl_explore.envs import UserEnv
from trl_explore.envs.user.simulators import Seen
from trl_explore.functional.images import scaled_bytes
from trl_explore.modules.specs import Path as Entry
from trl_explore.runs.agent import Agent
from trl_explore.runs.deploy.player import Stepper
from trl_explore.runs.errors import RunError
from trl_explore.runs.files import replacing, writing
from trl_explore.transforms import EpisodicReward
from trl_explore.transforms.keys import ACTION_MASK_KEY, ELAPSED_KEY, key_parts

Named = dict[str, Tensor]

STATE, NEXT = "state.", "next_"
_STARTED = f"{STATE}started"
_OTHER_WAY = "load_agent(RUN).act plays it from Python."


def export_agent(agent: Agent, path: str | Path, *, task: str | None = None) -> str:
    """Write one step of an agent to a file that runs without this library. Return its description.

    The inputs are the env's own observation, any mask and reward that the agent reads, and its
    ``state.*``, which is all zeros at an episode's start. The outputs are the env's own
    ``action``, or each ``action.*`` if it has parts, and each ``next_state.*``. None
    has a batch dimension.

    Args:
        agent: one on the CPU.
        path: it ends in ``.pt2``, for ``torch.export.load``, or in ``.onnx``.
        task: for a multi-task agent, the id of the env to play.
    """
    path = Path(path)
    if (kind := path.suffix.lower()) not in (".pt2", ".onnx"):
        raise RunError(f"{path} must end in .pt2 or .onnx.")
    if kind == ".onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise RunError("An .onnx file needs the onnx extra: run `pip install onnx onnxscript`.")
    if agent.env.device.type != "cpu":
        raise RunError("Load the agent on the CPU to export it.")
    stepper = Stepper(agent.policy, agent.env, task)
    if any(isinstance(x, EpisodicReward) for x in stepper.transform):
        raise RunError(
            f"This agent cannot be exported, since it reads a bonus that has a memory. {_OTHER_WAY}"
        )
    with torch.no_grad(), _explained("This agent cannot be exported"):
        program = as_program(NamedStep(stepper))
    if own := {str(x.target) for x in program.graph.nodes if "trl_explore" in str(x.target)}:
        raise RunError(f"This agent cannot be exported, since it runs {min(own)}. {_OTHER_WAY}")
    content = _as_pt2(program) if kind == ".pt2" else _as_onnx(program)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
    return _described(program, path)


@contextmanager
def _explained(refusal: str) -> Iterator[None]:
    """torch's exporters print whole graphs as they fail."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:200].rstrip(".")
        if "DataDependent" in type(cause).__name__:
            reason = "its work depends on the values it meets, as an adaptive ODE solver's does"
        raise RunError(f"{refusal}: {reason}. {_OTHER_WAY}") from error
    finally:
        logger.setLevel(level)


def _as_pt2(program: ExportedProgram) -> bytes:
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def _as_onnx(program: ExportedProgram) -> bytes:
    inputs = list(program.example_inputs[0][0])
    outputs = list(program.module()(program.example_inputs[0][0]))
    with _explained("This agent exports as .pt2, but not as .onnx"):
        model = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
    assert model is not None
    return model.model_proto.SerializeToString()


def _described(program: ExportedProgram, path: Path) -> str:
    zeros = program.example_inputs[0][0]
    lines = [f"The agent is {path}"]
    for title, tensors in (("Inputs", zeros), ("Outputs", program.module()(zeros))):
        lines.append(f"{title}:")
        lines += [
            f"  {name}: {list(x.shape)} of {str(x.dtype).removeprefix('torch.')}"
            for name, x in tensors.items()
        ]
    if any(name.startswith(STATE) for name in zeros):
        lines.append(
            "Begin an episode with each state at zero, and then feed each next_state back."
        )
    return "\n".join(lines)


class NamedStep(nn.Module):
    """Map named tensors, without a batch dimension, to ``"action"`` and each ``next_state.*``.

    Attributes:
        zeros: every input, with the state of an episode's start.
    """

    stepper: Stepper

    def __init__(self, stepper: Stepper) -> None:
        super().__init__()
        # Not as a submodule: torch.export would then keep unused weights, and fail on shared ones.
        vars(self)["stepper"], source = stepper, stepper.source
        if isinstance(source, UserEnv):
            specs = source.simulators.entries
            self.zeros = {_input_name(path): spec.zero() for path, spec in specs.items()}
            if source.simulators.mask_source:
                self.zeros[ACTION_MASK_KEY] = torch.ones(
                    sum(source.actions.sizes), dtype=torch.bool
                )
        else:
            self.zeros = {
                "observation": source.full_observation_spec_unbatched["observation"].zero()
            }
        for path, start in _starts(source).items():
            self.zeros[_input_name(path)] += start
        self.zeros |= {"reward": torch.zeros(()), ELAPSED_KEY: torch.ones(())}
        last = stepper.policy(stepper.first(self._values(self.zeros)))
        self._keys = {_state_name(key): key for key in last.keys(True, True)}
        self.zeros[_STARTED] = torch.zeros((), dtype=torch.bool)
        self.zeros |= {name: torch.zeros_like(last[key][0]) for name, key in self._keys.items()}

    def _values(self, inputs: Named) -> Named:
        if not isinstance(source := self.stepper.source, UserEnv):
            return {"observation": inputs["observation"][None]}
        entries = {path: inputs[_input_name(path)][None] for path in source.simulators.entries}
        entries |= {path: entries[path] - start for path, start in _starts(source).items()}
        mask = inputs[ACTION_MASK_KEY][None] if ACTION_MASK_KEY in inputs else None
        return source.read(Seen(entries, mask))

    def forward(self, inputs: Named) -> Named:
        stepper, values = self.stepper, self._values(inputs)
        last = TensorDict({key: inputs[name][None] for name, key in self._keys.items()}, [1])
        step = stepper.first(values)
        later = stepper.later(last, values, inputs["reward"], inputs[ELAPSED_KEY])
        for key, at_start in list(step.items(True, True)):
            if later[key] is not at_start:
                step[key] = torch.where(inputs[_STARTED], later[key], at_start)
        step = stepper.policy(step)
        state = {name: step[key][0].clone() for name, key in self._keys.items()}
        state[_STARTED] = torch.ones((), dtype=torch.bool)
        return self._own(step["action"]) | {NEXT + x: y for x, y in state.items()}

    def _own(self, action: Tensor) -> Named:
        if not isinstance(source := self.stepper.source, UserEnv):
            return {"action": action[0]}
        parts = source.simulators.own_tensors(source.actions.for_env(action))
        return {".".join(("action", *path)): part for path, part in parts.items()}


def _starts(source: Any) -> dict[Entry, Tensor]:
    starts = source.simulators.starts if isinstance(source, UserEnv) else {}
    return {path: torch.tensor(start) for path, start in starts.items() if np.any(start)}


def _input_name(path: Entry) -> str:
    return ".".join(("observation", *path))


def _state_name(key: Any) -> str:
    first, *rest = key_parts(key)
    return STATE + ".".join(rest if first == "next" else [f"last_{first}", *rest])


def _actions_among(outputs: Collection[str]) -> list[str]:
    return [name for name in outputs if not name.startswith(NEXT)]


class _Pruned(nn.Module):
    def __init__(self, whole: nn.Module, zeros: Named, kept: Collection[str]) -> None:
        super().__init__()
        self.whole, self._zeros, self._kept = whole, zeros, kept

    def forward(self, inputs: Named) -> Named:
        given = {name: inputs.get(name, zero) for name, zero in self._zeros.items()}
        outputs = self.whole(given)
        states = (NEXT + name for name in self._kept if STATE in name)
        return {name: outputs[name] for name in (*_actions_among(outputs), *states)}


def as_program(step: NamedStep) -> ExportedProgram:
    """Trace it in torch's own operators, with only the inputs that an action depends on."""
    whole = torch.export.export(step, (step.zeros,), strict=False)
    needed = _needed_inputs(whole, list(step.zeros), list(step(step.zeros)))
    zeros = {name: zero for name, zero in step.zeros.items() if name in needed}
    program = torch.export.export(
        _Pruned(whole.module(), step.zeros, zeros), (zeros,), strict=False
    )
    ours = torch.ops.trl_explore
    plain: dict[Any, Any] = {ours.look_up.default: lambda table, rows: table.index_select(0, rows)}
    plain |= {ours.scale_bytes.default: scaled_bytes, torch.ops.aten.where.self: _portable_where}
    return program.run_decompositions(plain)


def _portable_where(condition: Tensor, chosen: Tensor, other: Tensor) -> Any:
    """ONNX Runtime's ``Where`` takes no flags, and few kinds of integer."""
    dtype = torch.result_type(chosen, other)
    if dtype not in (torch.bool, torch.int8, torch.int16):
        return NotImplemented
    return torch.where(condition, chosen.int(), other.int()).to(dtype)


def _needed_inputs(program: ExportedProgram, inputs: list[str], outputs: list[str]) -> set[str]:
    """Follow the action back through the graph, and through the state into earlier steps."""
    program = program.run_decompositions({})  # Without writes in place, edges are all there is.
    nodes, signature = {x.name: x for x in program.graph.nodes}, program.graph_signature
    names = dict(zip(signature.user_inputs, inputs, strict=True))
    ends = dict(zip(outputs, signature.user_outputs, strict=True))
    waiting, seen = [ends[name] for name in _actions_among(outputs)], set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [x.name for x in nodes[node].all_input_nodes]
            if names.get(node, "").startswith(STATE):
                waiting.append(ends[NEXT + names[node]])
    return {name for node, name in names.items() if node in seen}
