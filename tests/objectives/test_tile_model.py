import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, Unbounded

from trl_explore.envs import GymSimulators, UserEnv
from trl_explore.modules import DreamerActor, DreamerBehaviour, DreamerSizes, TileWorldModel
from trl_explore.modules.dreamer.tile_model import _draw_together
from trl_explore.modules.specs import GridSpec
from trl_explore.objectives import DreamerBehaviourLoss, TileModelLoss
from trl_explore.objectives.tile_model import STATE_KEY
from trl_explore.transforms import AgentMemory

SIZES = DreamerSizes(units=32, layers=1, depth=8, bins=21)
PICK = 2


class Orchard(gymnasium.Env):
    """The view scrolls left or right over a ring of fruit. Only the first one picked is paid.

    Birds sit in the ring too, and do nothing.
    """

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        map=spaces.Box(0, 2, (3, 5, 2), np.uint8), bag=spaces.MultiDiscrete([10, 2])
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.map, self.picked = self.np_random.integers(3, size=(3, 9, 2), dtype=np.uint8), 0
        self.map[..., 1] *= self.np_random.random((3, 9)) < 0.2
        return self.seen(), {}

    def seen(self):
        return {"map": self.map[:, :5].copy(), "bag": np.array([self.picked, 0])}

    def step(self, action):
        picks = action == PICK and self.map[1, 2, 0] == 2
        if picks:
            self.map[1, 2, 0], self.picked = 0, self.picked + 1
        self.map = np.roll(self.map, (1, -1, 0)[action], 1)
        return self.seen(), float(picks and self.picked == 1), False, False, {}


gymnasium.register("Orchard-v0", Orchard, max_episode_steps=24)


def orchard(envs=3, steps=6):
    env = UserEnv(GymSimulators("Orchard-v0", envs), seed=0)
    world = TileWorldModel.from_env(env, SIZES)
    env = env.append_transform(AgentMemory(world.state_size))
    actor = DreamerActor(world, DreamerBehaviour(world))
    return TileModelLoss(world), env.rollout(steps, actor, break_when_any_done=False)


def test_the_memory_holds_the_rewarded_events_of_its_own_episode():
    torch.manual_seed(0)
    loss, batch = orchard(8, 48)
    memory = loss.world.layout.memory(batch[STATE_KEY].flatten(0, 1))[:, :-3]
    has_picked = (batch["observation", "bag"][..., 0] > 0).flatten().float()
    # Three actions, two rises, two falls, three kinds of ground and three of creature.
    events = torch.tensor([0.0, 0, 1, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0])
    assert 0 < has_picked.mean() < 1 and memory.equal(has_picked[:, None] * events)


def test_the_memory_counts_the_recent_actions_beside_a_creature():
    torch.manual_seed(0)
    loss, batch = orchard(4, 48)
    traces = loss.world.layout.memory(batch[STATE_KEY].flatten(0, 1))[:, -3:]
    for step, found in zip(batch.reshape(-1), traces, strict=True):
        if step["is_init"]:
            expected = torch.zeros(3)
        assert_close(found, expected)
        birds, expected = step["observation", "map"][..., 1], 0.9 * expected
        expected[step["action"]] += float(birds[[0, 1, 1, 2], [2, 1, 3, 2]].any())
    assert traces.max() > 1


def test_an_imagined_creature_moves_by_its_odds_and_neither_vanishes_nor_doubles():
    odds = torch.zeros(3, 3, 3)
    odds[1, 1, 2], odds[0, 1, 2], odds[1, 2, 2], odds[2, 1, 1] = 0.5, 0.125, 0.375, 1.0
    odds[..., 0] = 1 - odds.sum(-1)
    noise = (torch.arange(64) + 0.5).unsqueeze(1) / 64
    drawn = _draw_together(odds.expand(64, -1, -1, -1), noise).long()
    assert ((drawn == 2).sum((1, 2)) == 1).all()
    assert_close(torch.nn.functional.one_hot(drawn).float().mean(0), odds)


def test_each_steps_loss_is_its_own_cross_entropy_and_padding_counts_for_nothing():
    loss, batch = orchard()
    world, mask = loss.world, torch.arange(6).expand(3, 6) < 4
    whole = loss(short := batch[:, :4].clone())
    batch["collector", "mask"] = mask
    batch[STATE_KEY] = batch[STATE_KEY].where(mask[..., None], torch.nan)
    assert_close(loss(batch).to_dict(), whole.to_dict(), equal_nan=True)
    assert batch["is_trained"].equal(mask)
    assert_close(batch["step_loss"][:, :4], short["step_loss"])
    steps = short.reshape(-1)
    _, tiles, counters = world.predict(steps[STATE_KEY], world.encode_action(steps["action"]))
    for name, logits, ids, weight in (
        ("tiles", torch.stack(tiles, -2), steps["next", "observation", "map"], 0.2),
        ("counters", counters, steps["next", "observation", "bag"], 1),
    ):
        summed = torch.nn.functional.cross_entropy(
            logits.flatten(0, -2), ids.flatten().long(), reduction="sum"
        )
        assert_close(whole[f"loss_{name}"], weight * summed / len(steps))
    assert not counters.softmax(-1)[:, 1, 2:].any()  # That counter has two values.


def test_it_learns_to_imagine_scrolling_picking_and_a_reward_that_comes_once():
    torch.manual_seed(0)
    loss, batch = orchard(64, 72)
    world, steps, unseen = loss.world, batch[:48].reshape(-1), batch[48:].reshape(-1)
    optimizer = torch.optim.Adam(world.parameters(), 1e-2)
    for _ in range(600):
        terms = loss(steps[torch.randint(len(steps), (64, 1))])
        optimizer.zero_grad()
        sum(x for name, x in terms.items() if name.startswith("loss_")).backward()
        optimizer.step()
    action, truth = world.encode_action(unseen["action"]), unseen["next"]
    after = world.imagine(unseen[STATE_KEY], action, world.noise(len(unseen)))
    is_right = world.layout.tiles(after) == truth["observation", "map"]
    assert is_right[:, :, 1:-1].float().mean() > 0.99 > 0.96 > is_right.float().mean()
    picks = (truth["observation", "bag"] != unseen["observation", "bag"]).any(1)
    bag = world.layout.counters(after)
    assert (bag == truth["observation", "bag"]).all(1)[picks].float().mean() > 0.8
    reward, is_paid = world.two_hot.decode(world.reward_head(after)), truth["reward"][:, 0] > 0
    assert reward[is_paid].mean() > 0.7 and reward[picks & ~is_paid].mean() < 0.1


def test_the_barrier_raises_an_action_that_the_entropy_no_longer_can():
    loss, batch = orchard()
    loss(batch)
    behaviour, gradients = DreamerBehaviour(loss.world), []
    bias = [x for name, x in behaviour.actor.named_parameters() if name.endswith("bias")][-1]
    bias.data[PICK] = -30
    for barrier in (0.0, 0.3):
        terms = DreamerBehaviourLoss(loss.world, behaviour, horizon=1, barrier_coeff=barrier)(batch)
        gradients += [torch.autograd.grad(terms["loss_actor"], bias)[0][PICK].item()]
    assert gradients == pytest.approx([0, -0.3 / 3], abs=1e-5)


@pytest.mark.parametrize(
    "entries",
    [
        {"map": GridSpec(0, 3, (3, 5, 1), dtype=torch.uint8), "bag": MultiCategorical([3, 3])},
        {"map": GridSpec(0, 3, (4, 5, 2), dtype=torch.uint8), "bag": MultiCategorical([3, 3])},
        {"map": GridSpec(0, 99, (3, 3, 2), dtype=torch.uint8), "bag": MultiCategorical([3, 3])},
        {"map": GridSpec(0, 3, (3, 3, 2), dtype=torch.uint8), "bag": Unbounded(2)},
        {"map": Bounded(0, 1, (9,))},
    ],
)
def test_any_other_observation_is_refused_with_its_shapes(entries):
    with pytest.raises(ValueError, match=r"needs two entries.* has .*map \["):
        TileWorldModel({"observation": Composite(entries)}, Categorical(3))
