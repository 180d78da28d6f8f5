"""What a loop does outside of its CUDA graphs, counted with the CPU in the GPU's place."""

import math
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.recipes.driving import after_each_turn, run, weights
from trl_explore.envs.supply import Supply
from trl_explore.runs import Accelerator, RunError, metrics
from trl_explore.runs.compile import cuda_graphs

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}
LAUNCHES_A_REPLAY = 4  # The copy of its inputs, the replay, and about two copies of its outputs.
QUIET = ["report_every=1e6", "checkpoint_every=1e6", "eval.episodes=1", "eval.max_steps=2"]


class Counts:
    def __init__(self):
        self.launches = self.syncs = 0
        self.is_on = True

    @contextmanager
    def paused(self):
        was_on, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = was_on

    @contextmanager
    def counting(self):
        counts = self

        class Launches(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                counts.launches += counts.is_on and not op.is_view
                return op(*args, **(kwargs or {}))

        class Syncs(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                counts.syncs += counts.is_on and getattr(function, "__name__", "") in READS
                return function(*args, **(kwargs or {}))

        with Launches(), Syncs():
            yield


@pytest.fixture
def counts(monkeypatch):
    """Make every run capture. A stand-in for each CUDA graph calls its function, uncounted."""
    counts, make_accelerator = Counts(), Accelerator.__init__

    def capturing(accelerator, *arguments, **options):
        make_accelerator(accelerator, *arguments, **options)
        accelerator.captures.are_on = True

    def at_a_price(function, launches, syncs):
        def call(*arguments):
            counts.launches += counts.is_on * launches
            counts.syncs += counts.is_on * syncs
            with counts.paused():
                return function(*arguments)

        return call

    def graph(function, *_):
        return at_a_price(function, LAUNCHES_A_REPLAY, 0)

    def make_supply(supply, make, *rest, stock=Supply.__init__):
        stock(supply, at_a_price(make, 0, 1), *rest)  # It works on the host, and is sent once.

    monkeypatch.setattr(Accelerator, "__init__", capturing)
    monkeypatch.setattr(cuda_graphs, "CudaGraphModule", graph)
    monkeypatch.setattr(Supply, "__init__", make_supply)
    monkeypatch.setattr(metrics, "_is_at_hand", lambda value: False)
    return counts


@pytest.mark.parametrize(
    ("recipe", "overrides", "first", "last", "most_launches"),
    [
        ("r2d2_curiosity", "replay.warmup_frames=8192 bonus.pretrain_updates=1", 9216, 11264, 200),
        ("dqn", "env=labyrinth replay.warmup_frames=512", 1024, 1536, 600),
        ("ppo_bonus", "learner.epochs=1", 4096, 8192, 200),
    ],
)
@pytest.mark.slow_except(recipe=["r2d2_curiosity", "dqn"])
def test_a_default_run_seldom_launches_or_waits_between_reports(
    tmp_path, counts, recipe, overrides, first, last, most_launches
):
    seen = {}
    settings = [*overrides.split(), *QUIET, "compile=false", f"total_frames={last + 1}"]

    def note(run):
        seen[run.frames] = counts.launches, counts.syncs

    with counts.counting(), after_each_turn(note):
        run(tmp_path, *settings, recipe=recipe, preset="default")
    pairs = zip(seen[first], seen[last], strict=True)
    launches, syncs = (1000 * (after - before) / (last - first) for before, after in pairs)
    assert 0 < launches <= most_launches and syncs <= 5, (launches, syncs)


@pytest.mark.parametrize("recipe", ["r2d2_curiosity", "ppo_bonus", "dqn"])
@pytest.mark.slow_except(recipe="r2d2_curiosity")
def test_capturing_changes_no_weight(tmp_path, request, recipe):
    settings = ["env=labyrinth", "bonus=ride", *["replay.draw_together=1"] * (recipe == "dqn")]
    run(tmp_path / "plain", *settings, recipe=recipe)
    request.getfixturevalue("counts")
    run(tmp_path / "captured", *settings, recipe=recipe)
    torch.testing.assert_close(weights(tmp_path / "captured"), weights(tmp_path / "plain"))


def test_a_loss_that_stays_on_the_device_is_still_named_and_never_saved(tmp_path, counts):
    def spoil(run):
        if run.frames == 256:
            next(run.networks.q_network.parameters()).data.fill_(math.nan)

    fault = r"loss_\w+ became nan at frame 272.*checkpoint of frame 208 is kept"
    with after_each_turn(spoil), pytest.raises(RunError, match=fault):
        run(tmp_path, "report_every=1e6")
    assert [path.name[-3:] for path in (tmp_path / "checkpoints").glob("checkpoint-*")] == ["208"]
