import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrl.data import Bounded

from tests.modules.test_timed_models import MODELS
from trl_explore.data import Trajectories
from trl_explore.envs import GymVectorEnv, WindyGrid
from trl_explore.modules import ActionCritic, DeterministicPolicy, GapRNN, LatentODE, StateEncoder
from trl_explore.objectives import NStepDDPGLoss, TimedModelLoss, timed_open_loop
from trl_explore.runs import Fitting

MASK = ("collector", "mask")


def plain_error(model, batch, is_told):
    errors = []
    for row in batch:
        latent, seen = model.first_latent(1), row["observation"][:1]
        for step in row.split(1):
            seen = step["observation"] if is_told else seen
            seen, latent, _ = model.step(seen, step["action"], latent, step["next", "elapsed"][0])
            errors.append((seen - step["next", "observation"]).square().mean())
    return torch.stack(errors).mean()


def test_scheduled_sampling_goes_from_true_inputs_to_its_own_with_their_gradients():
    env = WindyGrid(3)
    model, batch = GapRNN.from_env(env), env.rollout(4)
    loss = TimedModelLoss(model, sampling_rate=0.5)
    for is_told in (True, False):
        ours, plain = loss(batch)["loss_state"], plain_error(model, batch, is_told)
        assert_close(ours, plain)
        assert_close(*(torch.autograd.grad(x, model.decoder.bias) for x in (ours, plain)))
        loss.after_update(), loss.after_update()
    assert_close(timed_open_loop(model, batch)[0], plain)


def test_the_kl_is_averaged_over_the_latents_entries():
    env = WindyGrid(3)
    model = LatentODE.from_env(env, latent_size=2)
    nn.init.zeros_(model.start_head[-1].weight)
    model.start_head[-1].bias.data = torch.tensor([2.0, 0, 0, 1])  # Means, then log-variances.
    kl = TimedModelLoss(model, kl_weight=3)(env.rollout(2))["loss_kl"]
    assert kl.item() == pytest.approx(3 * (2 + (torch.e - 2) / 2) / 2)


@pytest.mark.parametrize("kind", MODELS)
def test_padding_and_steps_after_an_episodes_end_change_no_loss_or_gradient(kind):
    env = WindyGrid(4)
    loss, clean = TimedModelLoss(kind.from_env(env, timer="learned")), env.rollout(5)
    clean[MASK] = torch.arange(5) < torch.tensor([[5], [3], [1], [2]])
    dirty, ended = clean.clone(), clean.exclude(MASK).clone()
    ended["next", "done"] = (torch.arange(5) == torch.tensor([[4], [2], [0], [1]])).unsqueeze(-1)
    for key in ("observation", ("next", "observation"), ("next", "elapsed")):
        dirty[key][~clean[MASK]] = torch.nan
    outcomes = []
    for batch in (clean, dirty, ended):
        torch.manual_seed(0)
        total = sum(loss(batch).values())
        outcomes.append([total, *torch.autograd.grad(total, list(loss.parameters()))])
    assert_close(outcomes[1], outcomes[0])
    assert_close(outcomes[2], outcomes[0])


def test_a_negative_gap_is_refused_by_episode_and_step():
    env = WindyGrid(3)
    batch = env.rollout(4)
    batch["next", "elapsed"][2, 1] = -1
    with pytest.raises(ValueError, match="gap of episode 2, step 1 is -1"):
        TimedModelLoss(GapRNN.from_env(env))(batch)


def test_early_stopping_goes_back_to_a_copy_of_the_best_weights():
    env = WindyGrid(12)
    train, validation, _ = Trajectories.from_rollout(env.rollout(5)).split(4)
    model = GapRNN.from_env(env)
    fitting = Fitting(TimedModelLoss(model), updates=100, length=5, validate_every=1, patience=3)
    fitting.begin(train, validation)
    errors = []
    while not fitting.is_over:
        if len(errors) == 4:
            model.decoder.bias.data += 100
        errors.append(fitting.step()["model_validation_mse"])
    fitting.end()
    assert (
        len(errors) == 7
        and timed_open_loop(model, validation.pieces(5))[0] == errors[3] < errors[-1]
    )


def test_by_default_a_fit_that_does_not_improve_stops_early():
    data = Trajectories.from_episodes([{"observations": [0.0, 1.0], "gaps": [1]}] * 5)
    loss = TimedModelLoss(GapRNN.from_steps(data.steps))
    fitting = Fitting(loss, updates=1000, length=1, lr=0, batch_size=4, validate_every=None)
    fitting.fit(data, data)
    assert fitting.done == 2 * (1 + 25)  # An epoch is two updates.


def test_a_refit_on_surprising_data_takes_no_step_larger_than_the_learning_rate():
    known, surprising = (
        Trajectories.from_episodes([{"observations": [0.0, after], "gaps": [1]}] * 5)
        for after in (0.0, 100.0)
    )
    model = GapRNN.from_steps(known.steps)
    fitting = Fitting(TimedModelLoss(model), updates=300, length=1, lr=1e-2, patience=None)
    fitting.fit(known, known)
    before, fitting.updates = model.decoder.bias.item(), 10
    fitting.fit(surprising, surprising)
    assert model.decoder.bias.item() - before == pytest.approx(10 * 1e-2, rel=0.05)


def test_a_model_that_knows_the_gap_beats_one_that_does_not():
    from trl_explore.modules import TimeBlindRNN

    env = WindyGrid(200)
    train, validation, _ = Trajectories.from_rollout(env.rollout(2)).split()
    errors = [
        Fitting(TimedModelLoss(model), updates=300, length=2, lr=1e-2).fit(train, validation)
        for model in (
            LatentODE.from_env(env, solver="fixed", steps=2, predict="change"),
            TimeBlindRNN.from_env(env, predict="change"),
        )
    ]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("latent_size", [0, 2])
def test_ddpg_discounts_by_elapsed_time_bootstraps_a_time_limit_and_trains_each_part_apart(
    latent_size,
):
    spec, keys = Bounded(-2.0, 2.0, (1,)), ["observation", "latent"][: 1 + bool(latent_size)]
    policy = DeterministicPolicy(StateEncoder(3, latent_size), spec)
    critic = ActionCritic(StateEncoder(3, latent_size), 1)
    batch = GymVectorEnv.from_id("Pendulum-v1", 3, timed=True).rollout(1)[:, 0]
    batch["latent"], batch["next", "latent"] = torch.randn(2, 3, 2)
    batch["next", "elapsed"] = torch.tensor([[0.0], [2.5], [1.0]])
    batch["next", "done"][1:], batch["next", "terminated"][2] = True, True
    losses = NStepDDPGLoss(policy, critic, gamma=0.9, in_keys=keys)(batch)

    now, then = ([side[key] for key in keys] for side in (batch, batch["next"]))
    target = batch["next", "reward"] + torch.tensor([[1], [0.9**2.5], [0]]) * critic(
        *then, policy(*then)
    )
    assert_close(batch["td_error"], (target - critic(*now, batch["action"])).abs()[:, 0])
    assert_close(losses["loss_actor"], -critic(*now, policy(*now)).mean())
    losses["loss_actor"].backward()
    assert all(x.grad is None for x in critic.parameters()) and policy.head[0].weight.grad.any()


@pytest.mark.parametrize(
    ("gaps", "action", "message"),
    [
        ((1, 3), 1, "gap is 1.5, but it must be a whole"),
        ((0.0, 1.0), 1, "from 0.0 to 1.0"),
        (None, 8, "index below 8"),
    ],
)
def test_data_that_the_model_cannot_hold_is_refused(gaps, action, message):
    log = {"observations": [[0, 0]] * 3, "actions": [0, action], "gaps": [1, 1.5]}
    data, model = Trajectories.from_episodes([log]), GapRNN.from_env(WindyGrid(), gaps=gaps)
    with pytest.raises(ValueError, match=f"Episode 0, step 1: .*{message}"):
        Fitting(TimedModelLoss(model), updates=1).fit(data, data)


def test_rewards_and_terminations_are_learned_from_the_true_steps():
    from trl_explore.envs import WindyGrid
    from trl_explore.modules import GapRNN

    env = WindyGrid(num_envs=64)
    batch, model = env.rollout(1), GapRNN.from_env(env, outcome_size=16)
    batch["next", "terminated"] = ends = batch["next", "observation"][..., :1] > 0
    steps = [batch[key][:, 0] for key in ("observation", "action", ("next", "observation"))]
    gap, reward = (batch["next", key].flatten() for key in ("elapsed", "reward"))
    model.outcomes.standardize_on(steps[0], steps[2], gap, reward)
    loss, optimizer = TimedModelLoss(model), torch.optim.Adam(model.outcomes.parameters(), 0.03)
    for _ in range(150):
        optimizer.zero_grad()
        sum(loss(batch).select("loss_reward", "loss_terminal").values()).backward()
        optimizer.step()
    rules = model.learned_rules()
    assert (rules.reward(*steps, gap) - reward).abs().max() < 0.3
    assert (rules.terminal(steps[2]) == ends.flatten()).float().mean() > 0.95
