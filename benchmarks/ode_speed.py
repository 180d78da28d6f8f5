"""One training iteration of a trained latent ODE on each solver."""

import copy
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import records
from benchmarks.contenders.turns import now
from trl_explore.data import Trajectories
from trl_explore.modules import Flow
from trl_explore.objectives import TimedModelLoss, timed_open_loop
from trl_explore.recipes import load_agent
from trl_explore.runs import Accelerator, Optimizer

_WITHIN = 1e-3
_TOLERANCES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6)


class TorchdiffeqFlow(nn.Module):
    """Its fastest form: time is rescaled, so that one solve from 0 to 1 serves every row's gap."""

    def __init__(self, field: Any, tolerance: float, first_step: float | None) -> None:
        super().__init__()
        self.field, self.tolerance, self.first_step = field, tolerance, first_step

    def forward(self, state: Tensor, gap: Tensor) -> Tensor:
        from torchdiffeq import odeint

        field, scale = self.field.bound(), gap.unsqueeze(1)
        return odeint(
            lambda _, z: scale * field(z),
            state,
            state.new_tensor([0.0, 1.0]),
            rtol=self.tolerance,
            atol=self.tolerance / 10,
            options={"first_step": self.first_step},
        )[-1]


class TorchdiffeqRK4(nn.Module):
    """Its fixed-step solver, on rescaled time too. Its RK4 is the 3/8 rule, of the same order."""

    def __init__(self, field: Any, steps: int) -> None:
        super().__init__()
        self.field, self.steps = field, steps

    def forward(self, state: Tensor, gap: Tensor) -> Tensor:
        from torchdiffeq import odeint

        field, scale = self.field.bound(), gap.unsqueeze(1)
        times = torch.linspace(0, 1, self.steps + 1, device=state.device)
        return odeint(lambda _, z: scale * field(z), state, times, method="rk4")[-1]


def trained_run() -> Path:
    """Return an HIV run with one long fit. Training it, the first time, takes some minutes."""
    folder = records.ROOT / "runs" / "benchmarks" / "ode_speed"
    if not (folder / "summary.json").exists():
        place = f"{'resume' if folder.exists() else 'out'}='{folder}'"
        recipe = [sys.executable, "-m", "trl_explore.recipes.latent_ode"]
        keys = [] if folder.exists() else ["seed=3", "imagine.schedule=after"]
        subprocess.run([*recipe, place, *keys], check=True)
    return folder


def measure(device: str) -> dict[str, Any]:
    """One update on 32 episodes of HIV, at each solver's cheapest setting that is accurate.

    torchdiffeq solves the whole batch at once on rescaled time. In the torchode row, torchode
    chooses the steps and our kernel computes their gradient.
    """
    trained = load_agent(folder := trained_run(), device=device).networks["model"]
    batch = Trajectories.load(folder / "trajectories.pt").pieces(50)[:32].to(device)

    def on(flow: Callable[..., nn.Module], **options: Any) -> Any:
        model: Any = copy.deepcopy(trained)
        model.flow = flow(model.flow.field, **options)
        return model

    def predict(model: Any) -> Tensor:
        torch.manual_seed(0)
        return timed_open_loop(model, batch)[1]

    tight = predict(on(Flow, tolerance=1e-7))

    def cheapest(flow: Callable[..., nn.Module], key: str, values: Any) -> tuple[Any, dict]:
        """Take the first setting whose open-loop predictions are all close to the tight solve's."""
        for value in values:
            model = on(flow, **{key: value})
            if (error := (predict(model) - tight).abs().max().item()) <= _WITHIN:
                return model, {"setting": f"{key} {value:g}", "error": error}
        raise RuntimeError(f"No {key} comes within {_WITHIN}.")

    chosen = {
        f"torchdiffeq, {label}": cheapest(
            functools.partial(TorchdiffeqFlow, first_step=first), "tolerance", _TOLERANCES
        )
        for label, first in (("its own first step", None), ("a first step of a quarter gap", 0.25))
    }
    chosen["torchdiffeq, RK4"] = cheapest(TorchdiffeqRK4, "steps", range(1, 99))
    chosen["torchode"] = cheapest(Flow, "tolerance", _TOLERANCES)
    chosen["fixed steps"] = cheapest(functools.partial(Flow, solver="fixed"), "steps", range(1, 99))
    compilers = {"fixed steps, torch.compile": "torch", "fixed steps, compiled": "auto"}
    chosen |= {name: copy.deepcopy(chosen["fixed steps"]) for name in compilers}

    updates, times = {}, {name: list[float]() for name in chosen}
    for name, (model, figures) in chosen.items():
        accelerator = Accelerator(
            torch.device(device), compile=name in compilers, compiler=compilers.get(name, "auto")
        )
        updates[name] = accelerator.update(TimedModelLoss(model), Optimizer({model: 0.0}, eps=1e-8))
        for _ in range(4):
            updates[name](batch)
        figures["compile_seconds"] = accelerator.compile_seconds
    for _ in range(9):
        for name, update in updates.items():
            start = time.perf_counter()
            update(batch)
            times[name].append(1e3 * (now() - start))
    return {"contenders": {x: chosen[x][1] | {"ms": statistics.median(times[x])} for x in chosen}}
