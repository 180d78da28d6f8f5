"""Running recipes from tests: in this process, and as the command."""

import csv
import functools
import re
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch

from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.cli.scripts import recipe_named
from trl_explore.recipes.common import training
from trl_explore.runs import Accelerator, Run, evaluate
from trl_explore.runs.progress import Progress

R2D2, TRACERS_OWN = "r2d2_curiosity", ("resets", "priorities", "statistics")
ROOT = Path(__file__).parents[2]


def run(folder, *overrides, recipe=R2D2, preset="smoke", device="cpu", draws=False):
    common = [f"preset={preset}", f"device={device}", f"out={folder}"]
    return _train(recipe, [*common, *overrides], draws)


def resume(folder, *overrides, recipe=R2D2, draws=False):
    return _train(recipe, [f"resume={folder}", *overrides], draws)


def skip_plots(patch):
    """The pictures take half of a smoke run, so a test must ask for them."""
    for name in ("run.save_curves", "run.save_episode", "measures.coverage.save_heat_maps"):
        patch.setattr(f"trl_explore.runs.{name}", lambda *arguments: None)
    patch.setattr("trl_explore.runs.run.evaluate", functools.partial(evaluate, record=False))


def _train(recipe, overrides, draws):
    with pytest.MonkeyPatch.context() as patch:
        if not draws:
            skip_plots(patch)
        return recipe_named(recipe).train(load_config(recipe, overrides))


def command(*arguments, **options):
    words = [Path(sys.executable).with_name("trl-explore"), *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=300, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


def weights(folder):
    return torch.load(folder / "weights.pt", weights_only=True)


def same_weights(first, second):
    return (first / "weights.pt").read_bytes() == (second / "weights.pt").read_bytes()


def rows(folder):
    """The rows of `metrics.csv`, without the one column that depends on the machine."""
    with (folder / "metrics.csv").open() as file:
        return [{**row, "seconds": None} for row in csv.DictReader(file)]


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in files}


class Killed(BaseException):
    pass


@contextmanager
def after_each_turn(action):
    tick = Run.tick
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "tick", lambda run: (tick(run), action(run)))
        yield


@contextmanager
def killed_at(frames):
    """End the run inside, with no chance to save, after the turn that reaches `frames`."""

    def kill(run):
        if run.frames >= frames:
            raise Killed

    with after_each_turn(kill), pytest.raises(Killed):
        yield


def compiled_run(folder, *overrides, backend="eager", may_fail=False, **options):
    """Return a compiled run's summary, and the number of graphs that it took.

    Those that only the tracer makes, such as that of the resets, are not counted.
    `torch.compile`'s graphs run as recorded. The parts' own tests put them through `aot_eager`.
    """
    made, subjects = [], []

    def accelerator(*arguments, **settings):
        made.append(Accelerator(*arguments, **settings, backend=backend))
        return made[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "Accelerator", accelerator)
        patch.setattr(Progress, "waiting", lambda _, why: nullcontext(subjects.append(why)))
        summary = run(folder, "compile=true", *overrides, **options)
    assert made[0].recompiles == 0 and (may_fail or made[0].compiler.attempts == made[0].graphs)
    return summary, made[0].graphs - sum(x.endswith(TRACERS_OWN) for x in subjects)


def cases_of(settings):
    """Return a `(recipe, overrides)` pair for each of each recipe's settings."""
    return [(recipe, overrides) for recipe, own in settings.items() for overrides in own]


def edit_as_the_guide_does(script):
    """Apply each `diff` block of the guide to a user's own recipe: a line, and what follows it."""
    text, guide = script.read_text(), (ROOT / "docs/own_recipe.md").read_text()
    for block in re.findall(r"^```diff\n(.*?)^```", guide, re.MULTILINE | re.DOTALL):
        lines = [line[1:] for line in block.splitlines(keepends=True)]
        assert text.count(lines[0]) == 1, lines[0]
        text = text.replace(lines[0], "".join(lines))
    script.write_text(text)
