import itertools

import pytest
import torch
from torch.testing import assert_close

from trl_explore.envs import SocialRoom
from trl_explore.modules import ActorCritic, PolicyActor, heads_for, learned_encoder
from trl_explore.objectives import IntrinsicLoss
from trl_explore.transforms import SocialInfluenceReward

RAW = ("next", "intrinsic_reward_raw")


def one_hot(indices, sizes):
    return torch.cat([torch.eye(size)[i] for i, size in zip(indices, sizes, strict=True)])


def ours(action):
    encoded = one_hot(action, (6, 2, 4, 16))
    return encoded if action[1] else torch.cat([encoded[:8], torch.zeros(20)])


@torch.no_grad()
def plain_loop(bonus, steps):
    """One env, one step and one action at a time, over all 768 draws of the four heads."""
    model, rewards, losses, previous = bonus.model, [], [], None
    every = list(itertools.product(range(6), range(2), range(4), range(16)))
    for step in steps:
        if previous is None:
            state = torch.zeros(32)
        known = torch.zeros(38) if previous is None else previous
        state = model.gru(model.embed(bonus.encoder(step["observation"]), known), state)

        def joint(action, state=state):
            move, word = model.predict(state, ours(action))
            return move.exp().outer(word.exp())

        heads = [head.softmax(0) for head in step["logits"].split([6, 2, 4, 16])]
        marginal = sum(
            joint(u) * torch.stack([p[i] for p, i in zip(heads, u, strict=True)]).prod()
            for u in every
        )
        actual, peer = joint(step["action"].tolist()), step["next", "peer_action"].tolist()
        counts = previous is not None and bool(step["peer_visible"])
        rewards.append(counts * (actual * (actual / marginal).log()).sum())
        losses.append(-actual[tuple(peer)].log() * counts)
        previous = torch.cat([ours(step["action"].tolist()), one_hot(peer, (5, 5))])
        previous = None if step["next", "done"] else previous
    return torch.stack(rewards), torch.stack(losses)


def test_each_env_keeps_its_own_memory_of_the_actions_really_taken():
    env = SocialRoom(num_envs=3, max_steps=4)
    bonus = SocialInfluenceReward.from_env(env)
    heads = heads_for(env.action_spec_unbatched, env.action_gates)
    network = ActorCritic(
        learned_encoder(env.observation_spec_unbatched["observation"], 8), heads, hidden_size=0
    )
    with torch.no_grad():
        for weight in (network.policy[-1].weight, *bonus.model.parameters()):
            weight.normal_(std=0.4)
    rollout = env.append_transform(bonus).rollout(
        7, PolicyActor(network), break_when_any_done=False
    )
    assert len(bonus.distinct_actions) == 390 and rollout[RAW].max() > 0.01
    losses = IntrinsicLoss(bonus, reduction="none")(rollout[:, 2:])["loss_influence"]
    for row in range(3):
        rewards, expected = plain_loop(bonus, rollout[row])
        assert_close(rollout[RAW][row, :, 0], rewards, atol=1e-5, rtol=1e-4)
        assert_close(losses[row], expected[2:])


@pytest.mark.parametrize("balance_classes", [False, True])
def test_a_trained_model_pays_for_the_request_and_not_for_the_peers_wandering(balance_classes):
    env = SocialRoom(num_envs=256)
    bonus = SocialInfluenceReward.from_env(
        env, logits_key=None, balance_classes=balance_classes, start_state="initial"
    )

    def often_asks(td):
        action = env.rand_action(td)["action"]
        action[torch.rand(256) < 0.3, 1:] = torch.tensor([1, 2, 5])
        return td

    loss, optimizer = IntrinsicLoss(bonus), torch.optim.Adam(bonus.parameters(), lr=1e-2)
    rollouts = [env.rollout(4, often_asks, break_when_any_done=False) for _ in range(21)]
    bonus.logits_key = "logits"  # Training needs no logits, and then tries no counterfactuals.
    for rollout in rollouts[1:] * 12:
        optimizer.zero_grad()
        loss(rollout)["loss_influence"].backward()
        optimizer.step()
    bonus.logits_key, fresh = None, rollouts[0]
    paid, figures = bonus(fresh)[RAW][:, 1:, 0], loss(fresh)
    answered = fresh["next", "utterance"][:, 1:] > 0
    assert paid[answered].mean() > 4 * paid[~answered].mean()
    assert 0 < figures["influence_f1"] < figures["influence_accuracy"] < 1
