"""Plain `torch.compile(fullgraph=True)` takes every public part, and agrees with eager."""

import functools
import inspect
from dataclasses import replace

import pytest
import torch
from tensordict.nn import TensorDictModuleBase
from torch.testing import assert_close
from torchrl.envs import InitTracker, Transform

from benchmarks import parts
from tests.compile import cases
from tests.compile.cases import CASES
from tests.transforms import test_contract as bonuses
from trl_explore import modules, objectives, transforms
from trl_explore.modules.scan import steps_compiled_with
from trl_explore.objectives import IntrinsicLoss

BASES = {"EncoderLoss", "EpisodicReward", "IntrinsicReward"}


def outcome(part, call, batch):
    """Return all that a call gives or changes."""
    part.zero_grad()
    torch.manual_seed(1)
    result = call(batch := batch.clone())
    if losses := [x.sum() for key, x in result.items() if key.startswith("loss_")]:
        torch.stack(losses).sum().backward()
    gradients = {
        name: torch.zeros_like(x) if x.grad is None else x.grad
        for name, x in part.named_parameters()
    }
    return result.to_dict(), batch.to_dict(), gradients, dict(part.named_buffers())


def assert_agree(
    make, backend="aot_eager", batches=lambda batch: [batch, batch.apply(torch.flipud)]
):
    torch.manual_seed(0)
    eager, batch = make()
    torch.manual_seed(0)
    twin = make()[0]
    compiled = torch.compile(twin, fullgraph=True, backend=backend)
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        torch._inductor.config.patch(fallback_random=True),
        steps_compiled_with(backend=backend),
    ):
        for each in batches(batch):
            each = each.apply(lambda x: x.clone(memory_format=torch.contiguous_format))
            expected = outcome(eager, eager, each)
            assert_close(
                outcome(twin, compiled, each), expected, rtol=1e-3, atol=1e-4, equal_nan=True
            )


def test_no_public_loss_transform_or_policy_lacks_a_case():
    public = {
        name
        for package in (modules, objectives, transforms)
        for name in package.__all__
        if inspect.isclass(kind := getattr(package, name))
        and issubclass(kind, Transform | TensorDictModuleBase)
    }
    assert len(public) > 45
    assert public - {name.split()[0] for name in CASES} == BASES | {"TimedModel"}


def is_a_variant(name):
    """A bonus alone is within its loss's case, and the timed models share one loss."""
    return name.endswith(("dynamics", "RNN")) or f"IntrinsicLoss of {name}" in CASES


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * is_a_variant(x)) for x in CASES]
)
def test_it_is_one_graph_with_eagers_values_and_gradients(name):
    assert_agree(CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "DreamerModelLoss",
        "DreamerBehaviourLoss through the dynamics",
        "IntrinsicLoss of Drift",
        "TimedModelLoss",
        "R2D2Loss",
    ],
)
def test_inductor_agrees_too(name):
    assert_agree(CASES[name], "inductor")


LOOPS = {
    "Dreamer's filter": lambda steps: parts.dreamer_model(replace(cases.SMALL, steps=steps)),
    "a user's bonus": functools.partial(cases.bonus, bonuses.Drift),
    "a plan": lambda steps: parts.planner(replace(cases.SMALL, steps=steps)),
    "the ODE bonus": functools.partial(cases.bonus, transforms.LatentODEReward),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.slow_except(name=["Dreamer's filter", "a user's bonus", "a plan"])
def test_a_longer_loop_makes_no_larger_graph(name):
    sizes = []

    class Counted(Exception):
        pass

    def count(graph, _):
        sizes.append(len(graph.graph.nodes))
        raise Counted

    for length in (9, 16):  # Sums over time take the same number of doublings for both.
        part, batch = LOOPS[name](length)
        with pytest.raises(Exception, match="Counted"):
            torch.compile(part, fullgraph=True, dynamic=False, backend=count)(batch)
    assert sizes[0] == sizes[1]


def one_envs_rollout(kind, **options):
    part, rollout = cases.bonus(kind, steps=12)
    return IntrinsicLoss(part, rescore=True, **options), rollout[0]


def in_order_and_shuffled(rollout):
    assert rollout.names == ["time"]
    shuffled = rollout[torch.tensor([5, 2, 9, 0, 7, 11, 1, 3, 10, 4, 8, 6])]
    return [rollout, shuffled.refine_names("time"), rollout]


@pytest.mark.parametrize(
    "kind", dict.fromkeys([transforms.LatentWorldModelReward, bonuses.Drift, *bonuses.BONUSES])
)
@pytest.mark.slow_except(kind=["LatentWorldModelReward", "Drift"])
def test_one_graph_tells_a_rollout_from_a_shuffled_minibatch(kind):
    assert_agree(lambda: one_envs_rollout(kind), batches=in_order_and_shuffled)


def test_so_does_the_cpc_transform():
    def make():
        transform, rollout = cases.cpc_transform()
        return transform, torch.cat([rollout[0], rollout[1]]).refine_names("time")

    assert_agree(make, batches=in_order_and_shuffled)


@pytest.mark.parametrize("options", [{"reduction": "none"}, {"burn_in": 2}])
def test_a_graph_refuses_a_shuffled_minibatch_whose_result_would_have_another_shape(options):
    loss, rollout = one_envs_rollout(transforms.LatentWorldModelReward, **options)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    shuffled = in_order_and_shuffled(rollout)[1]
    compiled(rollout.clone())
    with pytest.raises(RuntimeError, match=r"not consecutive|Run uncompiled"):
        compiled(shuffled)


LAYOUTS = {
    "flat": lambda x: x.reshape(-1),
    "sliced": lambda x: x[1:, 2:5],
    "padded": lambda x: x.set(
        ("collector", "mask"), torch.arange(6) < torch.tensor([[6], [2], [0]])
    ),
    "shuffled and flat": lambda x: x.reshape(-1)[torch.arange(18) * 7 % 18],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_agrees_on_any_layout_of_a_batch(layout):
    def make():
        part, rollout = cases.bonus(transforms.LatentWorldModelReward)
        return IntrinsicLoss(part, rescore=True), LAYOUTS[layout](rollout)

    assert_agree(make, batches=lambda batch: [batch])


@pytest.mark.slow
def test_a_rollout_that_is_cut_inside_the_graph_is_still_a_rollout():
    loss, rollout = one_envs_rollout(transforms.LatentWorldModelReward)
    loss.rescore = False

    def of_a_part(batch):
        return loss(batch[2:8])

    compiled = torch.compile(of_a_part, fullgraph=True, backend="aot_eager")
    assert_close(outcome(loss, compiled, rollout), outcome(loss, of_a_part, rollout))


@pytest.mark.parametrize("kind", [transforms.LatentWorldModelReward, transforms.RIDEReward])
def test_a_graph_takes_whole_episodes_without_a_stored_state_and_refuses_others(kind):
    def make():
        return kind.from_env(cases.maze()), cases.play(cases.maze().append_transform(InitTracker()))

    assert_agree(make)
    bonus, rollout = make()
    with pytest.raises(RuntimeError, match=r"mid-episode|Run uncompiled"):
        torch.compile(bonus, fullgraph=True, backend="aot_eager")(rollout[:, 1:])


def test_following_a_rollout_compiles_and_agrees():
    rollout = cases.play(cases.maze().append_transform(InitTracker()))
    bonus = transforms.LatentWorldModelReward.from_env(cases.maze(), update_stats=False)
    compiled = torch.compile(bonus.clone().follow, fullgraph=True, backend="aot_eager")
    for part in rollout.split(3, dim=1):
        assert_close(compiled(part.clone()).to_dict(), bonus.follow(part.clone()).to_dict())


def test_the_ode_bonus_takes_a_subclasss_own_step_on_a_batch_too():
    class Constant(transforms.LatentODEReward):
        def step(self, inputs, state):
            result = super().step(inputs, state)
            return result._replace(reward=torch.full_like(result.reward, 7))

    bonus = Constant.from_env(cases.maze(), start_state="initial")
    assert bonus(cases.play(cases.maze()))[bonuses.RAW].eq(7).all()
