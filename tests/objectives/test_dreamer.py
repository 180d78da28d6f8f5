import itertools

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import Bounded, Unbounded
from torchrl.modules import PercentileValueNorm, SymExpTwoHot

from tests.toy_envs import Counter
from trl_explore.envs import GymVectorEnv
from trl_explore.functional.returns import two_hot_loss
from trl_explore.modules import (
    DreamerActor,
    DreamerBehaviour,
    DreamerSizes,
    DreamerWorldModel,
    LatentEnsemble,
)
from trl_explore.objectives import (
    DreamerBehaviourLoss,
    DreamerModelLoss,
    EnsembleLoss,
    dreamer_open_loop,
)
from trl_explore.objectives.dreamer_model import as_moments
from trl_explore.runs import Accelerator, Optimizer
from trl_explore.transforms import AgentMemory

SIZES = DreamerSizes(belief=8, units=8, layers=1, variables=3, classes=4, blocks=2, bins=21)
KEYS = DreamerModelLoss.default_keys()


def counters(steps=8):
    """One env terminates every 3 steps, one is truncated every 5, and one goes on."""
    limited = lambda: gymnasium.wrappers.TimeLimit(Counter(), 5)  # noqa: E731
    env = GymVectorEnv(gymnasium.vector.SyncVectorEnv([lambda: Counter(3), limited, Counter]))
    return DreamerWorldModel.from_env(env, SIZES), env.rollout(steps, break_when_any_done=False)


def with_fixed_noise(world):
    world.noise = lambda *shape: torch.full((*shape, SIZES.variables), 0.4)
    return world


def test_the_two_hot_loss_is_torchrls():
    two_hot, logits = SymExpTwoHot(21), torch.randn(9, 21)
    value = torch.tensor([0, 0.3, -0.3, 7, -1e3, 1e12, -1e12, *two_hot.bins[[3, 12]]])
    assert_close(two_hot_loss(logits, value, two_hot.bins), two_hot.loss(logits, value))
    both = two_hot_loss(logits, torch.stack([value, 1 - value]), two_hot.bins)
    assert_close(both, two_hot.loss(logits, value) + two_hot.loss(logits, 1 - value))


def test_moments_hold_each_episodes_first_and_last_observation_with_the_action_that_led_to_each():
    batch = counters()[1]
    batch["action"] = torch.arange(1, 9).expand(3, 8)
    moments = as_moments(batch, ["observation"], KEYS, None)
    seen = (
        10 * moments.observations["observation"][..., 0]
        + moments.observations["observation"][..., 1]
    ).tolist()
    assert seen == [
        [3, 10, 11, 12, 13, 20, 21, 22],
        [2, 3, 4, 5, 10, 11, 12, 13],
        [1, 2, 3, 4, 5, 6, 7, 8],
    ]
    assert moments.action[:2].tolist() == [[3, 0, 4, 5, 6, 0, 7, 8], [2, 3, 4, 5, 0, 6, 7, 8]]
    assert moments.reward.equal((~moments.starts).float()) and moments.starts.equal(
        moments.action == 0
    )
    # A time limit leaves the continue target on.
    assert moments.terminated.nonzero().tolist() == [[0, 0], [0, 4]]
    losses, is_trained = moments.per_step(moments.action.float(), moments.valid)
    assert losses.equal(batch["action"] * is_trained.float()) and (~is_trained).sum(1).tolist() == [
        2,
        1,
        0,
    ]


def test_the_actors_state_is_the_one_that_training_finds_after_a_reset():
    env = GymVectorEnv.from_id("Pendulum-v1", 1, max_steps=4)
    world = with_fixed_noise(DreamerWorldModel.from_env(env, SIZES))
    actor = DreamerActor(world, DreamerBehaviour(world))
    batch = env.append_transform(AgentMemory(SIZES.state)).rollout(
        8, actor, break_when_any_done=False
    )
    DreamerModelLoss(world)(batch)
    assert (
        batch["posterior", "starts"][0].nonzero().item() == 3 and batch["action"].abs().max() <= 2
    )
    assert_close(batch["posterior", "state"][0, 3:7], batch["next", "recurrent_state"][0, 4:])


def test_a_steps_loss_matches_a_plain_reference_on_torchrls_modules():
    world, batch = counters()
    world, batch = with_fixed_noise(world), batch[2:]
    nn.init.normal_(world.reward_head.model[-1].weight)
    losses = DreamerModelLoss(world, free_nats=0.7)(batch)
    belief, z, expected = torch.zeros(1, 8), torch.zeros(1, 12), []
    for t, step in enumerate(batch.unbind(1)):
        action = nn.functional.one_hot(step["action"], 2) * float(t > 0)
        target, sense = step["next", "observation"].log1p(), world.senses["observation"]
        prior, _, belief = world.prior(z, belief, action)
        posterior = world.posterior(belief, sense.encoder(target))[0]
        q, p = (0.99 * x.softmax(-1) + 0.01 / 4 for x in (posterior, prior))
        z = nn.functional.one_hot((q.cumsum(-1) < 0.4).sum(-1), 4).flatten(1).float()
        state, kl = torch.cat([belief, z], 1), (q * (q / p).log()).sum().clamp(min=0.7)
        total = (sense.decoder(state) - target).square().sum() + 0.6 * kl
        total += world.two_hot.loss(world.reward_head(state), torch.ones(1)).sum()
        expected.append(total - world.continue_head(state).sigmoid().log().sum())
    assert_close(batch["step_loss"][0], torch.stack(expected).detach())
    assert_close(
        sum(x for name, x in losses.items() if name.startswith("loss_")), batch["step_loss"].mean()
    )
    assert losses["continue_accuracy_negative"].isnan() and losses["reward_accuracy_positive"] >= 0


def test_each_kl_trains_its_own_side_and_none_below_the_floor():
    world, batch = counters()
    weights = [
        world.prior.rnn_to_prior_projector[-1].bias,
        world.senses["observation"].encoder.model[0].bias,
    ]

    def reaches(name, **options):
        gradients = torch.autograd.grad(
            DreamerModelLoss(world, **options)(batch[:, :2].clone())[name],
            weights,
            allow_unused=True,
        )
        return [x is not None and bool(x.any()) for x in gradients]

    assert reaches("loss_dynamics", free_nats=0)[0] and reaches(
        "loss_representation", free_nats=0
    ) == [False, True]
    assert reaches("loss_dynamics", free_nats=99) == [False, False]


def test_garbage_in_padding_changes_nothing():
    world, batch = counters()
    loss = DreamerModelLoss(with_fixed_noise(world))
    batch["collector", "mask"] = (torch.arange(8) >= 3).expand(3, 8)
    dirty = batch.clone()
    for key in ("observation", ("next", "observation"), ("next", "reward")):
        dirty[key][:, :3] = torch.nan
    assert_close(loss(dirty).to_dict(), loss(batch).to_dict(), equal_nan=True)
    assert dirty["step_loss"].equal(batch["step_loss"]) and not batch["is_trained"][:, :3].any()


class Constant(nn.Module):
    """A head whose two-hot output is a function of the state's first entry."""

    def __init__(self, world, function):
        super().__init__()
        self.encode, self.function, self.weight = (
            world.two_hot.encode,
            function,
            nn.Parameter(torch.ones(1)),
        )

    def forward(self, state):
        return (self.encode(self.function(state[..., 0].detach())) + 1e-30).log() * self.weight


def test_the_td_error_takes_the_replayed_reward_and_never_crosses_a_reset():
    world, batch = counters()
    critic = DreamerBehaviour(world, ["reward", "disagreement"]).critics["reward"]
    critic.online = Constant(world, lambda x: 0 * x + 10)
    DreamerModelLoss(world, critic=critic, gamma=0.9)(batch)
    # 10 is the fixed point, through a time limit too. A termination pays only its 1.
    expected = 9.0 * (batch["next", "terminated"][..., 0] & batch["is_trained"])
    assert_close(batch["step_loss"], expected, atol=1e-4, rtol=0)
    assert (~batch["is_trained"]).sum(1).tolist() == [3, 2, 1] and expected.sum() == 9


def posterior_of(states, terminated=False):
    flags = torch.zeros(1, len(states), dtype=torch.bool)
    return TensorDict(
        posterior={"state": states[None], "valid": ~flags, "terminated": flags | terminated}
    )


def test_the_advantage_is_each_streams_own_over_its_own_spread_and_weighted():
    world = counters()[0]
    behaviour, ensemble = (
        DreamerBehaviour(world, ["reward", "disagreement"]),
        LatentEnsemble(world, 2),
    )
    world.reward_head = Constant(world, lambda x: 0 * x + 1)
    world.continue_head.model[-1].bias.data.fill_(99)
    ensemble.disagreement = lambda state, action: 0 * state[:, 0] + 4
    behaviour.critics["reward"].online = Constant(world, lambda x: 0 * x + 10)
    behaviour.critics["disagreement"].spread.high.fill_(2 / 0.99)
    behaviour.actor.model[-1].weight.data.zero_()
    options = {"horizon": 1, "gamma": 0.5, "entropy_coeff": 0.1, "ensemble": ensemble}
    loss = DreamerBehaviourLoss(
        world, behaviour, weights={"reward": 3, "disagreement": 1}, **options
    )
    advantage = (3 * (1 + 5 - 10) / 1 + 4 / 2) / 4
    log_half = torch.tensor(0.5).log().item()
    assert loss(posterior_of(torch.zeros(1, 20)))["loss_actor"].item() == pytest.approx(
        -log_half * (advantage - 0.1), rel=1e-4
    )
    ended = loss(posterior_of(torch.zeros(1, 20), terminated=True))
    assert ended["loss_actor"] == ended["loss_critic_reward"] == 0


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_imagination_trains_the_behaviour_alone_and_pays_each_steps_own_disagreement(task):
    env = GymVectorEnv.from_id(task, 2)
    world, batch = DreamerWorldModel.from_env(env, SIZES), env.rollout(4)
    behaviour, ensemble = DreamerBehaviour(world, ["disagreement"]), LatentEnsemble(world, 3)
    loss = DreamerBehaviourLoss(world, behaviour, ensemble=ensemble, horizon=1, entropy_coeff=0)
    DreamerModelLoss(world)(batch)
    torch.manual_seed(1)
    results = loss(batch)
    results["loss_actor"].backward()
    trained = {name.split(".")[0] for name, x in behaviour.named_parameters() if x.grad is not None}
    assert trained == {"actor"} and behaviour.actor.model[0].weight.grad.any()
    assert all(x.grad is None for x in [*world.parameters(), *ensemble.parameters()])

    torch.manual_seed(1)
    states, actions = loss.imagine(batch["posterior", "state"].flatten(0, 1))
    members = ensemble(states[:, 0], actions[:, 0].clamp(-1, 1))
    assert_close(results["imagined_disagreement"], members.std(0, correction=0).mean())


def test_the_ensemble_is_not_trained_across_a_reset():
    world, batch = counters()
    DreamerModelLoss(world)(batch)
    loss, posterior = EnsembleLoss(ensemble := LatentEnsemble(world, 2)), batch["posterior"]
    errors = [
        (ensemble(before["state"], after["action"]) - after["state"][8:]).square().sum()
        for row in posterior
        for before, after in itertools.pairwise(row)
        if not after["starts"]
    ]
    assert len(errors) == 18
    assert_close(loss(batch)["loss_ensemble"], torch.stack(errors).mean())


def test_open_loop_predictions_take_actions_in_line_with_training_and_no_later_observation():
    world, batch = counters()
    world, batch = with_fixed_noise(world), batch[2:].clone()
    predict = lambda x: dreamer_open_loop(world, x, context=2)["observation"][1][0]  # noqa: E731
    first, other = predict(batch), batch.clone()
    other["next", "observation"][:, 2:] = 99
    other["action"][:, 5] = 1 - other["action"][:, 5]
    assert (predict(other) != first).any(1).tolist() == [False] * 5 + [True] * 3


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_compiled_updates_agree_with_eager_on_fixed_noise(backend):
    weights = []
    for compiles in (False, True):
        torch.manual_seed(0)
        env = GymVectorEnv.from_id("Pendulum-v1", 2, max_steps=4)
        world = with_fixed_noise(DreamerWorldModel.from_env(env, SIZES))
        behaviour, batch = DreamerBehaviour(world), env.rollout(6, break_when_any_done=False)
        behaviour.noise = lambda *shape: torch.full((*shape, 1), 0.3)
        model_loss, actor_loss = (
            DreamerModelLoss(world),
            DreamerBehaviourLoss(world, behaviour, horizon=3),
        )
        fast = Accelerator(torch.device("cpu"), compile=compiles, backend=backend)
        update_model = fast.update(
            lambda x, loss=model_loss: loss(x).update(x.select("posterior")),
            Optimizer({world: 0.01}, eps=1, kind="sgd"),
        )
        update_actor = fast.update(
            actor_loss, Optimizer({behaviour: 0.1}, eps=1, kind="sgd"), actor_loss.after_update
        )
        for _ in range(3):
            update_actor(update_model(batch).select("posterior"))
        weights.append([world.state_dict(), behaviour.state_dict()])
    assert_close(*weights, atol=1e-4, rtol=1e-3)


def test_actions_keep_their_dtype_and_a_bound_of_no_width_is_harmless():
    spec = Bounded(torch.tensor([0.0, 2.0]), torch.tensor([4.0, 2.0]), dtype=torch.float64)
    world = DreamerWorldModel({"observation": Unbounded(3)}, spec)
    action = torch.tensor([[1.0, 2.0]], dtype=torch.float64)
    torch.testing.assert_close(world.decode_action(world.encode_action(action)), action)


@pytest.mark.parametrize("count", [1, 2, 21, 240])
def test_the_spread_of_returns_moves_as_torchrls_does(count):
    world = DreamerWorldModel({"observation": Unbounded(3)}, Bounded(-1.0, 1.0, (1,)))
    ours, stock = DreamerBehaviour(world).critics["reward"].spread, PercentileValueNorm()
    for returns in torch.randn(3, count, 1):
        ours.update(returns), stock.update(returns)
    assert_close(ours.state_dict(), stock.state_dict(), atol=1e-7, rtol=1e-5)
