"""What a CUDA graph needs of every recipe's updates and policy, checked on a CPU and any GPU."""

import gc

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrl.collectors import Collector

from tests.recipes.driving import after_each_turn, cases_of, compiled_run, run, weights
from tests.recipes.host_tensors import HostTensors
from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.runs import Accelerator, metrics, optimizer
from trl_explore.runs.compile._traced import tracing
from trl_explore.runs.folder import read_summary
from trl_explore.transforms.bonuses import BONUSES

DRIFT = "env=gym env.id=tests.toy_envs:Drift-v0"
# Each recipe, with the schedules and further updates that it has.
SETTINGS = {
    "r2d2_curiosity": ["bonus.plus={count:1,rnd:1} bonus.reinit_at=250", "env=atari"],
    "ppo_bonus": [
        "env=labyrinth bonus=rnd",
        "env=social bonus=influence",
        f"{DRIFT} bonus=e3b",
    ],
    "sac_bonus": ["bonus.decay_frames=300", "bonus=rnd bonus.times=e3b"],
    "representations": ["env=labyrinth encoder=curl", ""],
    "dqn": ["bonus=icm actor.exploration=boltzmann replay.draw_together=1"],
    "curl_dqn": [""],
    "multitask_dqn": [""],
    "latent_ode": ["env=windy", "env=windy model=none"],
    "latent_ode_mpc": [f"{DRIFT} planner.compile=true", f"{DRIFT} mode=model_free"],
    # The outer two-hot bins magnify rounding, and Adam makes that a whole step of the actor.
    "curious_dreamer": ["", f"{DRIFT} behaviour=plan2explore replay=td learner.actor_lr=1e-5"],
}
READS_BACK = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "equal")
ON_CUDA_TOO = {
    "r2d2_curiosity": ["env=atari bf16=true", "replay.on_cpu=true"],
    "ppo_bonus": [
        "env=labyrinth bonus.plus={ride:1,e3b:1}",
        "env=atari bonus=rnd bf16=true",
        "env=atari bonus=features bonus.most_gains=2",
    ],
}


class ReadingNothingBack(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not any(f"aten.{name}" in str(op) for name in READS_BACK), op
        return op(*args, **(kwargs or {}))


def watch_what_follows_each_graph(monkeypatch):
    """A CUDA graph also holds Adam's step, from the second on, and the update's `after`."""

    def watched(function):
        def call(*arguments):
            with ReadingNothingBack():
                return function(*arguments)

        return function and call

    def update(self, objective, optimizer, after=None):
        return stock(self, objective, optimizer, watched(after))

    stock = Accelerator.update
    monkeypatch.setattr(Accelerator, "update", update)
    monkeypatch.setattr(optimizer, "step_adam", watched(optimizer.step_adam))


@pytest.mark.parametrize(("recipe", "overrides"), cases_of({x: SETTINGS[x] for x in RECIPES}))
@pytest.mark.slow_except(recipe="r2d2_curiosity", overrides="bonus.reinit_at=250")
@pytest.mark.slow_except(recipe="ppo_bonus", overrides="env=labyrinth")
def test_each_step_is_one_fixed_graph_on_its_device_that_follows_the_schedules(
    tmp_path, trained, monkeypatch, recipe, overrides
):
    graphs, record = [], tracing.record

    def with_another_default_device(function, examples):
        # The CPU plays the GPU's part, and "meta" that of the default device.
        with torch.device("meta"):
            graphs.append(record(function, examples))
        return graphs[-1]

    monkeypatch.setattr(tracing, "record", with_another_default_device)
    watch_what_follows_each_graph(monkeypatch)
    settings = [*overrides.split(), "threads=1"]
    compiled_run(tmp_path / "graphs", "compiler=traced", *settings, recipe=recipe)
    assert graphs
    for node in (node for graph in graphs for node in graph.graph.nodes):
        assert not any(f"aten.{name}" in str(node.target) for name in READS_BACK)
        for value in tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor):
                assert value.device.type == "cpu", node
                assert all(isinstance(size, int) for size in value.shape), node

    # A graph fixes Python values, so a schedule that is kept in one would make the runs differ.
    # Adam magnifies a gradient that is only rounding, as before a whitening or a zero return.
    atol = 2e-3 if recipe == "curious_dreamer" or "atari" in overrides else 2e-4
    assert_same_training(weights(tmp_path / "graphs"), weights(trained(recipe, *settings)), atol)


def assert_same_training(graphed, plain, atol=2e-4):
    # Dreamer's early returns are rounding times bins of 5e8. Moving an eager run's first weights
    # by their last bit moves those percentiles by 0.07.
    plain = {name: x for name, x in plain.items() if ".spread." not in name}
    assert_close({name: graphed[name] for name in plain}, plain, atol=atol, rtol=1e-3)


@pytest.mark.parametrize(("recipe", "overrides"), cases_of({x: SETTINGS[x] for x in RECIPES}))
@pytest.mark.slow_except(recipe="r2d2_curiosity", overrides="bonus.reinit_at=250")
@pytest.mark.slow_except(recipe="ppo_bonus", overrides="env=labyrinth")
def test_torch_compile_trains_it_as_eager_does_with_no_break_or_recompile(
    tmp_path, trained, recipe, overrides
):
    settings = [*overrides.split(), "threads=1"]
    with torch._dynamo.config.patch(error_on_recompile=True):
        summary, graphs = compiled_run(
            tmp_path / "graphs", "compiler=torch", *settings, recipe=recipe
        )
    assert summary["compiler"] == "torch" and graphs
    assert_same_training(weights(tmp_path / "graphs"), weights(trained(recipe, *settings)))


OWN_PARTS = ("dqn", "bonus=tests.own_parts:Rebuild network.encoder=tests.own_parts:Small")
EVERY_BONUS = [
    (recipe, f"env={'social' if recipe == 'ppo_bonus' else 'labyrinth'} bonus={bonus}")
    for recipe in ("ppo_bonus", "r2d2_curiosity", "dqn")
    for bonus in BONUSES
    if bonus != "influence"
]


@pytest.mark.parametrize(("recipe", "overrides"), [*cases_of(SETTINGS), *EVERY_BONUS, OWN_PARTS])
@pytest.mark.slow_except(overrides=[own[0] for own in SETTINGS.values()])
def test_the_whole_loop_leaves_no_tensor_on_the_host(tmp_path, monkeypatch, recipe, overrides):
    def as_on_a_gpu(*arguments, **options):
        """There, the collector is told no device, and so its rollouts name none."""
        stock(*arguments, **options | {"device": None, "return_same_td": False})

    stock = Collector.__init__
    monkeypatch.setattr(Collector, "__init__", as_on_a_gpu)
    with HostTensors():
        assert run(tmp_path, *overrides.split(), recipe=recipe)["updates"] > 0


@pytest.mark.parametrize(("recipe", "overrides"), cases_of(SETTINGS))
@pytest.mark.slow_except(recipe="r2d2_curiosity", overrides="bonus.reinit_at=250")
@pytest.mark.slow_except(recipe=["dqn", "multitask_dqn", "curl_dqn"])
def test_no_autograd_graph_outlives_its_iteration(tmp_path, monkeypatch, recipe, overrides):
    """Its nodes would belong to the default stream, and torch refuses those in a capture."""
    monkeypatch.setattr(metrics, "_is_at_hand", lambda value: False)  # As on a GPU.

    def check(run):
        kept = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.grad_fn is not None]
        assert not kept, (run.frames, [x.grad_fn for x in kept])

    gc.collect()
    gc.freeze()  # What earlier tests left is not looked at.
    with after_each_turn(check):
        assert run(tmp_path, *overrides.split(), recipe=recipe)["updates"] > 0


def test_that_check_finds_an_index_that_was_left_on_the_host():
    with HostTensors():
        values, order = torch.ones(3, device="cpu"), torch.randperm(3).chunk(1)[0]
        assert values.index_select(0, order.to(values.device)).equal(values[order])
        with pytest.raises(AssertionError, match="index_select would mix devices"):
            values.index_select(0, order)


@pytest.mark.parametrize("recipe", ["r2d2_curiosity", "dqn", "curious_dreamer"])
@pytest.mark.slow_except(recipe="r2d2_curiosity")
def test_prefetched_batches_pay_for_the_same_updates_and_are_saved_around(
    tmp_path, trained, recipe
):
    plain = read_summary(trained(recipe))
    ahead = run(tmp_path / "ahead", "replay.on_cpu=true", "replay.prefetch=2", recipe=recipe)
    assert ahead["updates"] == plain["updates"]
    assert weights(tmp_path / "ahead").keys() == weights(trained(recipe)).keys()


@pytest.mark.slow
def test_a_bonus_that_is_compiled_before_its_encoder_trains_is_not_compiled_again(
    tmp_path, monkeypatch
):
    # On a GPU, nothing waits for the first update to be compiled.
    never = property(lambda _: False, lambda *_: None)
    monkeypatch.setattr(Accelerator, "is_warming_up", never, raising=False)
    summary, _ = compiled_run(tmp_path, "env.pixels=true", "compiler=torch", "eval.every=200")
    assert summary["updates"] > 0


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("recipe", "overrides"),
    cases_of({x: [*SETTINGS[x], *ON_CUDA_TOO.get(x, ())] for x in RECIPES}),
)
def test_it_trains_through_cuda_graphs(tmp_path, recipe, overrides):
    summary, _ = compiled_run(tmp_path, *overrides.split(), recipe=recipe, device="cuda")
    assert summary["device"] == "cuda:0" and summary["updates"] > 0 and summary["cuda_graphs"]
    assert all(value.is_cpu and value.isfinite().all() for value in weights(tmp_path).values())
