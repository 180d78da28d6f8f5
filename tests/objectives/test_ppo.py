import math

import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

from tests.toy_envs import Noise
from trl_explore.envs import GymVectorEnv
from trl_explore.modules import ActorCritic, FlatEncoder, PolicyActor, heads_for, learned_encoder
from trl_explore.modules.actions import NEVER, CategoricalHeads
from trl_explore.objectives import MultiHeadPPOLoss, RewardStream, StreamGAE
from trl_explore.transforms import AgentMemory

ACTIONS = {
    "index": spaces.Discrete(3),
    "heads": spaces.MultiDiscrete([2, 3, 4]),
    "floats": spaces.Box(-1, 1, (2,)),
}


def played(actions="index", hidden_size=8, num_values=1, gates=None):
    make = [lambda: Noise(spaces.Box(-1, 1, (3,)), ACTIONS[actions])] * 4
    env = GymVectorEnv(SyncVectorEnv(make), joint_actions=False)
    encoder = learned_encoder(env.observation_spec_unbatched["observation"], 8)
    heads = heads_for(env.action_spec_unbatched, gates)
    network = ActorCritic(encoder, heads, hidden_size=hidden_size, num_values=num_values)
    nudge(network)
    env = env.append_transform(AgentMemory(8))
    return network, env.rollout(24, PolicyActor(network), break_when_any_done=False)


def nudge(network):
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize("hidden_size", [0, 8])
def test_the_ratio_is_one_before_the_first_update_and_the_trunk_runs_once(actions, hidden_size):
    network, rollout = played(actions, hidden_size)
    chunks, calls = StreamGAE(network, [RewardStream()])(rollout).reshape(-1, 6), []
    features = network.unroll(chunks)
    assert_close(
        network.heads.log_prob(network.policy(features), chunks["action"]),
        chunks["action_log_prob"],
    )
    assert_close(network.value(features), chunks["state_value"])
    network.encoder.register_forward_hook(lambda *_: calls.append(1))
    losses = MultiHeadPPOLoss(network, reduction="none")(chunks)
    assert_close(losses["loss_objective"], -chunks["advantage"][..., 0], atol=1e-4, rtol=1e-4)
    assert calls == [1]


def test_a_missing_recurrent_state_is_an_error():
    network, rollout = played()
    with pytest.raises(KeyError, match="AgentMemory"):
        network.unroll(rollout.exclude("recurrent_state"))


@pytest.mark.parametrize("clip_value", [None, 0.2])
def test_with_one_head_it_equals_torchrls_loss(clip_value):
    network, rollout = played()
    StreamGAE(network, [RewardStream()])(rollout)
    nudge(network)
    options = {
        "clip_value": clip_value,
        "entropy_coeff": 0.1,
        "critic_coeff": 0.5,
        "normalize_advantage": True,
    }
    logits = TensorDictModule(network.policy, ["features"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    critic = TensorDictModule(network.value, ["features"], ["state_value"])
    stock = ClipPPOLoss(actor, critic, loss_critic_type="l2", functional=False, **options)
    flat = rollout.copy().update(
        {"features": network.unroll(rollout), "action_log_prob": rollout["action_log_prob"][..., 0]}
    )
    expected, losses = stock(flat), MultiHeadPPOLoss(network, **options)(rollout)
    assert 0 < losses["clip_fraction"] < 1
    for name in ("loss_objective", "loss_entropy", "loss_critic", "entropy"):
        assert_close(losses[name], expected[name])


@pytest.mark.parametrize(("floor", "shrinks_by"), [(0.01, 1), (0.5, 20)])
def test_the_floor_shrinks_the_objective_only_when_advantages_are_small(floor, shrinks_by):
    network, rollout = played()
    noise = torch.randn_like(rollout["state_value"])
    rollout["advantage"] = 0.1 * noise / noise.std()
    rollout["value_target"] = 4 * noise.sign()
    nudge(network)
    plain, floored = (
        MultiHeadPPOLoss(network, normalize_advantage=True, advantage_floor=x)(rollout)
        for x in (0.0, floor)
    )
    assert_close(floored["loss_objective"] * shrinks_by, plain["loss_objective"])
    assert all(floored[name] == plain[name] for name in ("loss_entropy", "loss_critic"))


def test_the_barrier_pulls_on_a_rare_action_and_skips_an_illegal_one():
    heads = CategoricalHeads([3, 2])
    logits = torch.tensor([0.0, -30.0, NEVER, 0.0, 0.0], requires_grad=True)
    assert heads.barrier(logits).tolist() == pytest.approx([(30 + math.log(0.1)) / 2, 0])
    (pull,) = torch.autograd.grad(heads.barrier(logits).sum(), logits)
    assert pull.tolist() == pytest.approx([0.5, -0.5, 0, 0, 0])
    assert torch.autograd.grad(heads.entropy(logits).sum(), logits)[0].abs().max() < 1e-10


def test_the_gaussian_head_equals_torchs_normal():
    network, rollout = played("floats")
    normal = torch.distributions.Normal(rollout["logits"], network.heads.log_std.exp())
    assert_close(rollout["action_log_prob"][..., 0], normal.log_prob(rollout["action"]).sum(-1))
    assert_close(network.heads.entropy(rollout["logits"])[..., 0], normal.entropy().sum(-1))


def test_draws_follow_the_logits():
    chances = torch.tensor([0.9, 0.1, 0.2, 0.3, 0.5])
    heads = CategoricalHeads([2, 3], one_hot=True)
    assert_close(
        heads.sample(chances.log().expand(20_000, 5)).float().mean(0), chances, atol=0.015, rtol=0
    )


def test_each_head_is_clipped_alone_a_closed_one_is_not_trained_and_the_value_counts_once():
    network = ActorCritic(
        FlatEncoder((1,)), CategoricalHeads([2, 2], gates={1: (0, 1)}), hidden_size=0
    )
    ratios, ones = torch.tensor([[1.5, 9.0], [1.5, 0.5]]), torch.ones(2, 1)
    batch = TensorDict(
        observation=0 * ones,
        action=torch.tensor([[0, 0], [1, 0]]),
        action_log_prob=(0.5 / ratios).log(),
        advantage=ones,
        state_value=0 * ones,
        value_target=2 * ones,
        batch_size=[2],
    )
    losses = MultiHeadPPOLoss(network, entropy_coeff=1.0, reduction="none")(batch)
    assert losses["loss_objective"].tolist() == pytest.approx([-1.2 / 2, -(1.2 + 0.5) / 2])
    assert losses["loss_entropy"].tolist() == pytest.approx([-0.693147 / 2, -0.693147])
    assert losses["loss_critic"].tolist() == [2, 2]
    (gradient,) = torch.autograd.grad(losses["loss_objective"][0], network.policy[-1].bias)
    assert not gradient.any()


def plain_gae(network, row, place, gamma, episodic):
    """Every next value from the network, and a loop backwards."""
    values, advantages, later = row["state_value"][:, place].tolist(), [], 0.0
    after = network.value(network.step(*network.inputs(row["next"]))[0])[:, place].tolist()
    for t in reversed(range(len(row))):
        step = row["next"][t]
        following = after[t] * (not step["terminated"]) if episodic else [*values, after[-1]][t + 1]
        goes_on = not (episodic and step["done"])
        later = (
            step["reward"].item() + gamma * following - values[t] + gamma * 0.8 * later * goes_on
        )
        advantages.insert(0, later)
    return torch.tensor(advantages)


def test_two_streams_match_a_plain_loop_at_terminations_and_truncations():
    network, rollout = played(num_values=2)
    rollout["next", "reward"] = torch.randn(4, 24, 1)
    for flag in ("done", "terminated"):
        rollout["next", flag][:, -1] = False
    assert (rollout["next", "done"] & ~rollout["next", "terminated"]).any()
    streams = [RewardStream(gamma=0.9, weight=2.0), RewardStream(gamma=0.5, episodic=False)]
    for row in StreamGAE(network, streams, lmbda=0.8)(rollout):
        each = torch.stack(
            [plain_gae(network, row, 0, 0.9, True), plain_gae(network, row, 1, 0.5, False)], -1
        )
        assert_close(row["advantage"][:, 0], each @ torch.tensor([2.0, 1.0]))
        assert_close(row["value_target"], each + row["state_value"])


def test_a_run_on_return_bootstraps_from_a_typical_start_when_a_row_ends_with_its_episode():
    network = ActorCritic(FlatEncoder((1,)), CategoricalHeads(2), hidden_size=0)
    ends, zeros = torch.tensor([True, False, True]).view(1, 3, 1), torch.zeros(1, 3, 1)
    after = {"observation": zeros, "reward": zeros, "done": ends, "terminated": ends}
    rollout = TensorDict(
        {"state_value": torch.tensor([1.0, 8, 2]).view(1, 3, 1), "next": after}, [1, 3]
    )
    StreamGAE(network, [RewardStream(gamma=0.5, episodic=False)], lmbda=0.0)(rollout)
    assert rollout["value_target"].flatten().tolist() == [4, 1, 4]


def test_a_given_encoder_keeps_its_weights():
    encoder = torch.nn.Linear(3, 4)
    before = encoder.weight.clone()
    ActorCritic(encoder, CategoricalHeads(2))
    assert encoder.weight.equal(before)


def test_a_padded_batch_is_refused():
    network, rollout = played()
    rollout = StreamGAE(network, [RewardStream()])(rollout)
    with pytest.raises(ValueError, match="split_trajs=False"):
        MultiHeadPPOLoss(network)(rollout.set(("collector", "mask"), torch.ones(4, 24).bool()))
