"""Writing an agent as a ``.pt2`` or ``.onnx`` file."""

import importlib.util
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import torch
from torch.export import ExportedProgram

from trl_explore.runs.agent import Agent
from trl_explore.runs.deploy.graph import NEXT, STATE, NamedStep, as_program
from trl_explore.runs.deploy.stepper import Stepper
from trl_explore.runs.errors import RunError
from trl_explore.runs.files import replacing, writing


def export_agent(agent: Agent, path: str | Path, *, task: str | None = None) -> str:
    """Write one step of an agent to a file that runs without this library. Return its description.

    The inputs are the env's own observation, any mask and reward that the agent reads, and its
    ``state.*``, which is all zeros at an episode's start. The outputs are the env's own
    ``action``, and each ``next_state.*``. None has a batch dimension.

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


_OTHER_WAY = "load_agent(RUN).act plays it from Python."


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
    outputs = ["action", *(NEXT + name for name in inputs if name.startswith(STATE))]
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
