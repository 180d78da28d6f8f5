import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import Bounded, Categorical

from trl_explore import modules
from trl_explore.envs import WindyGrid
from trl_explore.functional.choices import best_gap
from trl_explore.modules import (
    GapChooser,
    LatentODE,
    Rules,
    ShootingPlanner,
    StateEncoder,
    TimedModel,
)
from trl_explore.modules.ode.timers import LearnedTimer, UniformTimer
from trl_explore.transforms import LatentTracker

# Whether each reads the gap, and whether it samples its first latent.
MODELS = {
    modules.LatentODE: (True, True),
    modules.ODERNN: (True, False),
    modules.VAERNN: (False, True),
    modules.DecayRNN: (True, False),
    modules.GapRNN: (True, False),
    modules.TimeBlindRNN: (False, False),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_latent_tracked_on_an_env_is_that_of_each_episode_unrolled(kind):
    env = WindyGrid(3, max_steps=4)
    model = kind.from_env(env, predict="change")
    steps = env.append_transform(LatentTracker(model)).rollout(8, break_when_any_done=False)
    for episode in steps.split(4, dim=1):
        gaps, first = episode["next", "elapsed"][..., 0], episode["latent"][:, 0]
        inputs = episode["observation"], episode["action"]
        predictions, latents = model.unroll(*inputs, gaps, first, True)
        assert_close(latents, episode["latent"])
        assert_close(predictions, model(episode.clone())["next", "observation"])
        sees_time = not model.unroll(*inputs, gaps + 1, first, True).predictions.equal(predictions)
        assert (sees_time, bool(first.any())) == MODELS[kind]


def test_the_path_inside_a_gap_is_what_each_shorter_gap_would_predict():
    model = LatentODE(2, Categorical(3), tolerance=1e-6, predict="change")
    inputs = torch.randn(4, 2), torch.randint(3, (4,)), model.first_latent(4)
    each = [model.step(*inputs, torch.full((4,), float(gap)))[0] for gap in (1, 2, 3)]
    assert_close(model.path(*inputs, 3), torch.stack(each, dim=1), atol=1e-4, rtol=0)


def test_an_odometer_is_predicted_and_never_read():
    model = modules.GapRNN(2, Categorical(3), predict="change", odometers=[1])
    rest = torch.zeros(1).long(), model.first_latent(1), torch.ones(1)
    near, far = (model.step(torch.tensor([[0.3, x]]), *rest)[0] for x in (0.0, 50.0))
    assert_close(far - near, torch.tensor([[0.0, 50.0]]))


def test_standardising_one_sample_gives_no_nan_and_leaves_it_as_it_was():
    sample = torch.tensor([[3.0, -1.0]])
    encoder = StateEncoder(2, latent_size=1).standardize_on(sample)
    assert encoder(sample + 2, torch.ones(1, 1)).tolist() == [[2, 2, 1]]
    assert sample.tolist() == [[3, -1]]


def test_timers_draw_gaps_as_often_as_they_occur():
    rows = torch.zeros(20_000, 1)
    shares = UniformTimer((2, 4))(rows).long().bincount() / len(rows)
    assert_close(shares, torch.tensor([0, 0, 1, 1, 1]) / 3, atol=0.015, rtol=0)
    assert UniformTimer((1.0, 2.0))(rows).frac().mean() == pytest.approx(0.5, abs=0.02)
    assert [UniformTimer((2, 4), x)(rows)[0] for x in ("min", "max", "mid", 7)] == [2, 4, 3, 7]

    whole, real = LearnedTimer(1, (1, 3)), LearnedTimer(1, (0.0, 5.0))
    optimizer = torch.optim.Adam([*whole.parameters(), *real.parameters()], 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        sum(x.loss(rows[:4], torch.tensor([1.0, 3, 3, 3])).mean() for x in (whole, real)).backward()
        optimizer.step()
    assert (whole(rows) == 1).float().mean() == pytest.approx(0.25, abs=0.02)
    assert real(rows)[0].item() == pytest.approx(2.5, abs=0.02)


class Line(TimedModel):
    """Moves at the action's speed for 2 ticks."""

    def __init__(self):
        super().__init__(1, SPEED, latent_size=1, predict="change", timer=UniformTimer((2, 2)))
        nn.init.ones_(self.decoder.weight), nn.init.zeros_(self.decoder.bias)

    def advance(self, inputs, latent, gap):
        return inputs[:, 1:] * gap.unsqueeze(1)


SPEED = Bounded(-1.0, 1.0, (1,))


def test_a_plan_is_discounted_from_each_gaps_start_and_stops_at_a_terminal_state():
    rules = Rules(lambda seen, action, after, gap: after[:, 0], lambda after: after[:, 0] > 5)
    options = {"actor": lambda seen, _: seen * 0 + 1, "value": lambda seen, _: 100 * seen[:, 0]}
    planner = ShootingPlanner(Line(), rules, SPEED, horizon=2, gamma=0.5, noise=0, **options)
    scores, _ = planner.score_plans(torch.tensor([[0.0], [2.0], [4.0]]), torch.zeros(3, 1))
    assert scores.tolist() == [2 + 4 / 4 + 400 / 16, 4 + 6 / 4, 6]


def test_shooting_steers_each_env_to_its_goal():
    rules = Rules(lambda seen, action, after, gap: -after[:, 0].abs())
    step = TensorDict(
        observation=torch.tensor([[1.0], [-0.5]]), latent=torch.zeros(2, 1), batch_size=[2]
    )
    action = ShootingPlanner(Line(), rules, SPEED, horizon=1)(step)["action"]
    assert_close(action, torch.tensor([[-0.5], [0.25]]), atol=0.03, rtol=0)


def at(*places):
    places = torch.tensor(places).unsqueeze(1)
    return TensorDict(observation=places, latent=0 * places, batch_size=[len(places)])


def test_more_rounds_of_planning_come_closer():
    rules = Rules(lambda seen, action, after, gap: -after[:, 0].abs())

    def error(iterations):
        sizes = {"horizon": 1, "candidates": 16, "elites": 4, "iterations": iterations}
        actions = ShootingPlanner(Line(), rules, SPEED, **sizes)(at(*[1.0] * 200))["action"]
        return (actions + 0.5).abs().median()

    assert error(4) < error(1) / 4


@pytest.mark.parametrize("correlation", [0.0, 0.5])
def test_a_plans_noise_keeps_its_spread_and_is_correlated_in_time(correlation):
    tried = []
    rules = Rules(lambda seen, action, after, gap: tried.append(action[:, 0]) or gap)
    options = {"actor": lambda seen, _: 0 * seen, "noise": 0.1, "correlation": correlation}
    spec = Bounded(-10.0, 10.0, (1,))
    ShootingPlanner(Line(), rules, spec, horizon=3, candidates=20_000, **options)(at(0.0))
    near, far = correlation, correlation**2
    expected = torch.tensor([[1, near, far], [near, 1, near], [far, near, 1]])
    assert_close(torch.stack(tried).cov(), expected, atol=0.05, rtol=0)


def test_without_an_actor_every_round_is_correlated_and_the_first_is_uniform():
    tried = []
    rules = Rules(lambda seen, action, after, gap: tried.append(action[:, 0]) or gap)
    sizes = {"horizon": 2, "candidates": 20_000, "elites": 1000, "iterations": 2}
    ShootingPlanner(Line(), rules, SPEED, correlation=0.8, **sizes)(at(0.0))
    quartiles = tried[1].quantile(torch.tensor([0.25, 0.5, 0.75]))
    assert_close(quartiles, torch.tensor([-0.5, 0.0, 0.5]), atol=0.03, rtol=0)
    for plans in torch.stack(tried).split(2):
        assert plans.corrcoef()[0, 1].item() == pytest.approx(0.79, abs=0.03)


@pytest.mark.parametrize("same_gaps", [True, False])
def test_plans_on_the_same_gaps_differ_only_by_their_actions(same_gaps):
    model, rules = Line(), Rules(lambda seen, action, after, gap: gap)
    model.timer = UniformTimer((1, 1000))
    sizes = {"horizon": 3, "candidates": 5, "elites": 1, "gamma": 1.0}
    planner = ShootingPlanner(model, rules, SPEED, same_gaps=same_gaps, **sizes)
    scores = planner.score_plans(torch.zeros(10, 1), torch.zeros(10, 1))[0].view(2, 5)
    assert (scores == scores[:, :1]).all() == same_gaps and scores[0, 0] != scores[1, 0]


def test_acting_noise_is_a_share_of_half_the_range():
    rules, sizes = Rules(lambda seen, action, after, gap: gap), {"candidates": 1, "elites": 1}
    options = {"actor": lambda seen, _: 0 * seen, "noise": 0, "acting_noise": 0.1, "horizon": 1}
    planner = ShootingPlanner(Line(), rules, Bounded(-4.0, 4.0, (1,)), **sizes, **options)
    assert planner(at(*[0.0] * 2000))["action"].std().item() == pytest.approx(0.4, rel=0.1)


def test_no_gap_is_shorter_than_allowed_or_goes_past_a_terminal_state():
    value = torch.tensor([[9.0, 1, 2, 0], [0, 0, 0, 99], [0, 0, 0, 99]])
    terminal = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0]]).bool()
    assert best_gap(torch.ones(3, 4).cumsum(1) / 8, value, terminal, gamma=1, least=2).tolist() == [
        3,
        3,
        4,
    ]


@pytest.mark.parametrize("per_tick", [True, False])
def test_the_oracle_looks_when_the_goal_is_reached_and_not_after(per_tick):
    env = WindyGrid(64)
    step = env.reset().set("action", torch.ones(64).long())
    env.states["state"] = step["observation"] = torch.tensor([-0.3, 1.0]).repeat(64, 1)
    chooser = GapChooser(
        None, env.rules, lambda seen: 0 * seen[:, 0], oracle=env.foresee, per_tick=per_tick
    )
    after = env.step(chooser(step))["next"]
    assert after["terminated"].float().mean() > 0.95 and after["elapsed"].equal(step["gap"])
    assert len(step["gap"].unique()) > 1


def test_a_broken_model_stops_the_planner():
    rules = Rules(lambda seen, action, after, gap: after[:, 0])
    step = TensorDict(observation=torch.tensor([torch.nan]), latent=torch.zeros(1))
    with pytest.raises(FloatingPointError, match="not finite"):
        ShootingPlanner(Line(), rules, SPEED)(step)
