"""What every bonus promises. To test a new one, add it to BONUSES."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import (
    ActionScaling,
    GymEnv,
    InitTracker,
    ObservationNorm,
    RenameTransform,
    SerialEnv,
    StepCounter,
    check_env_specs,
)

from tests.toy_envs import Noise
from trl_explore import transforms
from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import GymVectorEnv
from trl_explore.objectives import IntrinsicLoss
from trl_explore.transforms import (
    BonusStep,
    IntrinsicReward,
    LatentWorldModelReward,
    MeanStdNormalizer,
    ReturnNormalizer,
)


class Drift(IntrinsicReward):
    """A bonus as a user would write it: on the base class's scan, with a nonzero start state."""

    @classmethod
    def from_env(cls, env, **options):
        bonus = cls(**{"normalizer": ReturnNormalizer(), **options})
        bonus.gain = torch.nn.Linear(1, 1)
        return bonus

    def initial_state(self):
        return {"trace": self.scale.new_ones(1)}

    def encode(self, observation, action, next_observation):
        change = (next_observation.float() - observation.float()).abs()
        return {"change": change.sum(-1, keepdim=True)}

    def step(self, inputs, state):
        change = inputs["change"].reshape(len(state["trace"]), -1).mean(1, keepdim=True)
        trace = 0.5 * state["trace"] + self.gain(change).tanh()
        reward = (trace + change).squeeze(-1)
        return BonusStep(reward, {"loss_drift": (trace.squeeze(-1) - 1) ** 2}, {"trace": trace})


BONUSES = [LatentWorldModelReward, Drift]
pytestmark = pytest.mark.parametrize("kind", BONUSES)

VECTOR, INDEX = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)
BONUS, RAW = ("next", "intrinsic_reward"), ("next", "intrinsic_reward_raw")


def noise_env(observations=VECTOR, actions=INDEX):
    make = [lambda: Noise(copy.deepcopy(observations), actions)] * 3
    return GymVectorEnv(SyncVectorEnv(make))


def attach(kind, env=None, **options):
    env = noise_env() if env is None else env
    bonus = kind.from_env(env, **{"update_stats": False, **options})
    return env.append_transform(bonus), bonus


def play(env, steps=24):
    rollout = env.rollout(steps, break_when_any_done=False)
    assert rollout["next", "done"][..., :-1, :].any()
    return rollout


def rescored(bonus, batch):
    return bonus(batch.exclude(("next", bonus.out_key), ("next", bonus.raw_key)).clone())


def test_every_exported_bonus_is_listed(kind):
    exported = [getattr(transforms, name) for name in transforms.__all__]
    bonuses = {part for part in exported if issubclass(part, IntrinsicReward)} - {IntrinsicReward}
    assert bonuses <= set(BONUSES)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (VECTOR, INDEX),
        (spaces.Box(-1, 1, (3,), np.float64), spaces.Box(-1, 1, (2,))),
        (spaces.Box(0, 255, (1, 40, 40), np.uint8), INDEX),
        (spaces.Box(0, 255, (40, 40, 3), np.uint8), INDEX),
        (spaces.Box(0, 9, (7, 7, 3), np.uint8), INDEX),
        (spaces.MultiDiscrete([4, 6]), INDEX),
    ],
    ids=["vector", "float64-continuous", "image", "image-channels-last", "grid", "integers"],
)
def test_a_batch_scores_as_the_env_did(kind, observations, actions):
    env, bonus = attach(kind, noise_env(observations, actions))
    check_env_specs(env)
    rollout = play(env)
    assert rollout[BONUS].shape == rollout["next", "reward"].shape
    assert rollout[BONUS].std() > 0 and not rollout[BONUS].requires_grad
    assert_close(rescored(bonus, rollout)[BONUS], rollout[BONUS])
    assert_close(rescored(bonus, rollout[:, 7:])[BONUS], rollout[BONUS][:, 7:])


@pytest.mark.parametrize("copies", [None, 2])
def test_it_works_on_torchrls_own_envs_with_one_hot_actions_and_nested_keys(kind, copies):
    def make():
        env = GymEnv("CartPole-v1").append_transform(StepCounter(7))
        return env.append_transform(RenameTransform(["observation"], [("agent", "view")]))

    keys = {"observation_key": ("agent", "view"), "out_key": ("agent", "bonus")}
    env, bonus = attach(kind, make() if copies is None else SerialEnv(copies, make), **keys)
    check_env_specs(env)
    rollout = play(env)
    assert_close(
        rescored(bonus, rollout)["next", "agent", "bonus"], rollout["next", "agent", "bonus"]
    )


def test_the_tasks_reward_is_left_alone(kind):
    env, bonus = attach(kind)
    assert env.reward_key == "reward"
    assert bonus(play(env))["next", "reward"].eq(1).all()


def test_nothing_crosses_an_episode_boundary(kind):
    env, bonus = attach(kind)
    rollout = play(env)
    row = rollout[rollout["next", "done"][:, :-1].flatten(1).any(1)][:1]
    end = int(row["next", "done"].flatten().nonzero()[0]) + 1
    before, after = slice(0, end), slice(end, None)
    for changed, kept in ((before, after), (after, before)):
        other = row.clone()
        other["observation"][:, changed] += 5
        other["next", "observation"][:, changed] -= 5
        assert_close(rescored(bonus, other)[RAW][:, kept], row[RAW][:, kept])
        losses = [IntrinsicLoss(bonus, reduction="none")(batch) for batch in (other, row)]
        for name, loss in losses[0].items():
            assert_close(loss[:, kept], losses[1][name][:, kept])


def test_an_episodes_last_observation_is_scored(kind):
    env, bonus = attach(kind)
    rollout = play(env)
    done, other = rollout["next", "done"].squeeze(-1), rollout.clone()
    other["next", "observation"][done] += 5
    assert torch.equal(~rescored(bonus, other)[RAW].isclose(rollout[RAW]).squeeze(-1), done)


def test_only_the_envs_that_reset_lose_their_state(kind):
    env, bonus = attach(kind)
    start, rollout = env.reset(), play(env)
    done = rollout["next", "done"][:, :-1]
    assert (done.any(0) & ~done.all(0)).any()
    for key in bonus.state_keys:
        expected = torch.where(done, start[key].unsqueeze(1), rollout["next", key][:, :-1])
        assert torch.equal(rollout[key][:, 1:], expected)


def test_a_missing_state_is_an_error_unless_a_fresh_start_is_asked_for(kind):
    env, bonus = attach(kind)
    rollout = play(env)
    bare = rollout.exclude(*bonus.state_keys)
    with pytest.raises(KeyError, match="needs its state"):
        bonus(bare)
    bonus.start_state = "initial"
    assert_close(rescored(bonus, bare)[BONUS], rollout[BONUS])


@pytest.mark.parametrize("update_stats", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_only_update_stats_decides_what_scoring_changes(kind, update_stats, training):
    env, bonus = attach(kind, update_stats=update_stats)
    bonus.train(training)
    rollout = play(env)
    for score in (lambda: bonus(rollout), lambda: play(env)):
        before = copy.deepcopy(bonus.state_dict())
        score()
        moved = [name for name, old in before.items() if not old.equal(bonus.state_dict()[name])]
        assert bool(moved) == update_stats
        assert all(name.startswith("normalizer.") for name in moved)


def test_scale_and_clip_apply_after_normalising(kind):
    env, bonus = attach(kind, normalizer=MeanStdNormalizer(), scale=0.5, clip=1.0)
    rollout = play(env)
    bonus.update_stats = True
    raw = rollout[RAW]
    expected = 0.5 * ((raw - raw.mean()) / raw.std(correction=0)).clamp(-1, 1)
    assert_close(bonus(rollout)[BONUS], expected)


def test_a_clone_on_a_buffer_rescores_windows_with_the_current_weights(kind):
    env, bonus = attach(kind)
    buffer = SequenceReplayBuffer(300, unroll=4, burn_in=2, state_keys=bonus.state_keys)
    for rollout in Collector(env, frames_per_batch=21, total_frames=84):
        buffer.extend(rollout)
    stored = buffer[:]
    real = stored["collector", "mask"]
    buffer.append_transform(bonus.clone())
    assert_close(buffer[:][BONUS][real], stored[BONUS][real])
    with torch.no_grad():
        for weight in bonus.parameters():
            weight += 0.1
    assert not buffer[:][BONUS][real].allclose(stored[BONUS][real])


def test_no_state_leaks_between_the_slices_of_a_flat_sample(kind):
    env, bonus = attach(kind)
    rollout = play(env.append_transform(InitTracker())).flatten()
    sampler = SliceSampler(slice_len=2, end_key=("next", "done"))
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(72), sampler=sampler, batch_size=16)
    buffer.extend(rollout.set("expected", rollout[BONUS]))
    sample = buffer.append_transform(bonus.clone()).sample()
    assert_close(sample[BONUS], sample["expected"])
    slices = sample.reshape(8, 2)  # The sampler marks each one's first step `is_init`.
    assert_close(rescored(bonus, slices)[BONUS], slices["expected"])
    with pytest.raises(KeyError, match="needs its state"):
        bonus(slices.exclude(*bonus.state_keys))


def test_a_shuffled_minibatch_of_one_rollout_is_not_taken_for_a_sequence(kind):
    env, bonus = attach(kind, GymEnv("CartPole-v1").append_transform(StepCounter(7)))
    minibatch = play(env)[torch.randperm(24)[:12]]
    assert_close(rescored(bonus, minibatch)[BONUS], minibatch[BONUS])


def test_it_scores_the_policys_action_and_refuses_to_precede_what_rewrites_its_inputs(kind):
    pendulum = GymEnv("Pendulum-v1").append_transform(StepCounter(7))
    env, bonus = attach(kind, pendulum.append_transform(ActionScaling()))
    rollout = play(env)
    assert_close(rescored(bonus, rollout)[BONUS], rollout[BONUS])
    with pytest.raises(ValueError, match="ObservationNorm rewrites 'observation'"):
        env.append_transform(ObservationNorm(1.0, 2.0, in_keys=["observation"])).reset()


def test_garbage_in_padding_changes_nothing(kind):
    env, bonus = attach(kind)
    clean = play(env)
    real = torch.ones(3, 24, dtype=torch.bool)
    real[0, :5] = real[1, 20:] = False
    dirty = clean.set(("collector", "mask"), real).clone()
    for key in ("observation", ("next", "observation"), *bonus.state_keys):
        dirty[key][~real] = torch.nan
    dirty["action"][~real] = 99
    results = []
    for batch in (clean, dirty):
        scorer = copy.deepcopy(bonus.clone())
        scorer.update_stats = True
        loss = sum(IntrinsicLoss(scorer, rescore=True)(batch).values())
        trained = [weight for weight in scorer.parameters() if weight.requires_grad]
        results.append((loss, batch[BONUS], torch.autograd.grad(loss, trained)))
    assert_close(*results)


def test_its_loss_falls_with_training(kind):
    env, bonus = attach(kind)
    rollout, loss = play(env), IntrinsicLoss(bonus)
    optimizer, history = torch.optim.Adam(loss.parameters(), lr=1e-2), []
    for _ in range(80):
        history.append(sum(loss(rollout).values()))
        optimizer.zero_grad()
        history[-1].backward()
        optimizer.step()
    assert history[-1] < 0.7 * history[0]


def test_a_state_dict_restores_it(kind):
    env, bonus = attach(kind, update_stats=True)
    rollout = play(env)
    restored = kind.from_env(noise_env())
    restored.load_state_dict(bonus.state_dict())
    assert torch.equal(rescored(restored, rollout)[BONUS], rescored(bonus, rollout)[BONUS])


def test_scoring_and_training_compile_as_one_graph(kind):
    env, bonus = attach(kind, update_stats=True)
    rollouts = [play(env, 8).contiguous() for _ in range(2)]
    eager = IntrinsicLoss(bonus, burn_in=2, rescore=True)
    twin = IntrinsicLoss(copy.deepcopy(bonus.clone()), burn_in=2, rescore=True)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rollout in rollouts:
            other = rollout.clone()
            assert_close(compiled(other).to_dict(), eager(rollout).to_dict())
            assert_close(other[BONUS], rollout[BONUS])
    assert_close(twin.state_dict(), eager.state_dict())


def test_a_missing_key_and_a_taken_name_are_refused(kind):
    with pytest.raises(KeyError, match=r"'pixels'.*observation"):
        attach(kind, observation_key="pixels")[0].rollout(2)
    with pytest.raises(ValueError, match="already has 'reward'"):
        attach(kind, out_key="reward")[0].rollout(2)
