"""What every bonus promises. To test a new one, add it to BONUSES."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import Categorical, LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import (
    ActionScaling,
    GymEnv,
    InitTracker,
    ObservationNorm,
    RenameTransform,
    SerialEnv,
    StepCounter,
    Transform,
    check_env_specs,
)

from tests.toy_envs import Noise
from trl_explore import transforms
from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import GymVectorEnv
from trl_explore.objectives import IntrinsicLoss
from trl_explore.testing import check_bonus
from trl_explore.testing.contract import stored_keys as own_keys
from trl_explore.transforms import (
    BonusStep,
    CPCReward,
    DEIRReward,
    DisagreementReward,
    E3BReward,
    EpisodicCountReward,
    EpisodicReward,
    ETDReward,
    FeatureCountReward,
    ICMReward,
    IntrinsicReward,
    LatentODEReward,
    LatentWorldModelReward,
    MaxInfoReward,
    MeanStdNormalizer,
    NGUReward,
    NovelDReward,
    RE3Reward,
    ReturnNormalizer,
    RIDEReward,
    RNDReward,
    SocialInfluenceReward,
)


class Drift(IntrinsicReward):
    """A bonus as a user would write it: on the base class's scan, with a nonzero start state."""

    loss_keys = ("loss_drift",)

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


class Peer(Transform):
    """Gives any env a peer who acts at random, so that influence can join the suite."""

    def _call(self, step):
        return step.set("peer_action", torch.randint(3, step.batch_size))

    def _reset(self, _, reset):
        return self._call(reset)

    def transform_observation_spec(self, spec):
        return spec.set("peer_action", Categorical(3, spec.shape))


BONUSES = [
    CPCReward,
    DisagreementReward,
    Drift,
    E3BReward,
    EpisodicCountReward,
    FeatureCountReward,
    ETDReward,
    DEIRReward,
    NGUReward,
    RE3Reward,
    ICMReward,
    LatentODEReward,
    LatentWorldModelReward,
    MaxInfoReward,
    NovelDReward,
    RIDEReward,
    RNDReward,
    SocialInfluenceReward,
]
pytestmark = pytest.mark.parametrize("kind", BONUSES)

OPTIONS = {
    E3BReward: {"embedding_size": 8},
    **{
        kind: {"embedding_size": 8, "memory_size": 6} for kind in (ETDReward, DEIRReward, NGUReward)
    },
    RE3Reward: {"memory_size": 6, "across_episodes": False},
    EpisodicCountReward: {"resolution": 1.5, "normalizer": MeanStdNormalizer()},
    FeatureCountReward: {
        "resolution": 1.5,
        "context": 0,
        "pairs": 4,
        "rarity": 0,
        "normalizer": MeanStdNormalizer(),
    },
    SocialInfluenceReward: {
        "logits_key": None,
        "visible_key": None,
        "normalizer": MeanStdNormalizer(),
    },
}
CONTRASTIVE = (CPCReward, DEIRReward, ETDReward)
# Replay keeps their whole raw bonus.
STORED_WHOLE = (
    DEIRReward,
    E3BReward,
    EpisodicCountReward,
    ETDReward,
    FeatureCountReward,
    RE3Reward,
)
# These score an observation and an action, whatever comes of them.
LOOK_AHEAD = (DisagreementReward, MaxInfoReward, SocialInfluenceReward)

VECTOR, INDEX = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)
BONUS, RAW = ("next", "intrinsic_reward"), ("next", "intrinsic_reward_raw")


def noise_env(observations=VECTOR, actions=INDEX):
    make = [lambda: Noise(copy.deepcopy(observations), actions)] * 3
    return GymVectorEnv(SyncVectorEnv(make))


def attach(kind, env=None, **options):
    env = noise_env() if env is None else env
    if kind is SocialInfluenceReward:
        if env.action_spec.dtype.is_floating_point:
            with pytest.raises(ValueError, match="must be discrete"):
                kind.from_env(env.append_transform(Peer()), visible_key=None)
            pytest.skip("influence takes discrete actions")
        env = env.append_transform(Peer())
    bonus = kind.from_env(
        env, **{"update_stats": False, **copy.deepcopy(OPTIONS.get(kind, {})), **options}
    )
    return env.append_transform(bonus), bonus


def play(env, steps=24):
    rollout = env.rollout(steps, break_when_any_done=False)
    assert rollout["next", "done"][..., :-1, :].any()
    return rollout


def rescored(bonus, batch):
    return bonus(batch.exclude(("next", bonus.out_key), ("next", bonus.raw_key)).clone())


def scored_afresh(bonus, episodes):
    """Score rows that begin with episodes, from their transitions alone."""
    twin = bonus.clone()
    twin.start_state = "initial"
    return rescored(twin, episodes.exclude(*own_keys(bonus)))


@pytest.mark.filterwarnings("error:.*(cannot be compiled|only zeros|reinit_at)")
@pytest.mark.slow_except(kind=["Drift", "E3BReward", "FeatureCountReward"])
def test_it_passes_check_bonus(kind):
    def make_env():
        return noise_env().append_transform(Peer())

    check_bonus(kind, make_env, **OPTIONS.get(kind, {}))


def test_it_subclasses_one_of_the_two_public_bases_and_nothing_else(kind):
    assert kind.__bases__ in [(IntrinsicReward,), (EpisodicReward,)]


def test_every_exported_bonus_is_listed(kind):
    exported = [getattr(transforms, name) for name in transforms.__all__]
    bonuses = {x for x in exported if isinstance(x, type) and issubclass(x, IntrinsicReward)}
    assert set(transforms.bonuses.BONUSES.values()) == bonuses - {IntrinsicReward, EpisodicReward}
    assert bonuses - {IntrinsicReward, EpisodicReward} <= set(BONUSES)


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
    assert rollout[BONUS].any() and not rollout[BONUS].requires_grad
    assert_close(scored_afresh(bonus, rollout)[BONUS], rollout[BONUS], atol=1e-5, rtol=1e-4)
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
        assert_close(scored_afresh(bonus, other)[RAW][:, kept], row[RAW][:, kept])
        if kind in CONTRASTIVE:  # Its loss takes the batch's other steps as negatives.
            continue
        losses = [IntrinsicLoss(bonus, reduction="none")(batch) for batch in (other, row)]
        for name in (name for name in losses[0].keys() if name.startswith("loss_")):  # noqa: SIM118
            assert_close(losses[0][name][:, kept], losses[1][name][:, kept])


def test_an_episodes_last_observation_is_scored(kind):
    env, bonus = attach(kind)
    rollout = play(env)
    done, other = rollout["next", "done"].squeeze(-1), rollout.clone()
    other["next", "observation"][done] += 50
    changed = ~scored_afresh(bonus, other)[RAW].isclose(rollout[RAW], atol=1e-6).squeeze(-1)
    assert not changed[~done].any() and changed[done].any() != (kind in LOOK_AHEAD)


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
    bare = rollout.exclude(*own_keys(bonus))
    with pytest.raises(KeyError, match="needs its state") if own_keys(bonus) else nullcontext():
        bonus(bare)
    bonus.start_state = "initial"
    assert_close(rescored(bonus, bare)[BONUS], rollout[BONUS])


@pytest.mark.parametrize("update_stats", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_only_update_stats_decides_what_scoring_changes(kind, update_stats, training):
    env, bonus = attach(kind, update_stats=update_stats)
    bonus.train(training)
    rollout = play(env)
    for score, carried in ((lambda: bonus(rollout), ()), (lambda: play(env), ("carried.",))):
        before = copy.deepcopy(bonus.state_dict())
        score()
        moved = [name for name, old in before.items() if not old.equal(bonus.state_dict()[name])]
        moved = [name for name in moved if not name.startswith(carried)]
        assert bool(moved) == update_stats and all("moments." in name for name in moved)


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
    is_stored_whole = kind in STORED_WHOLE
    assert buffer[:][BONUS][real].allclose(stored[BONUS][real]) == is_stored_whole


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
    with pytest.raises(KeyError, match="needs its state") if own_keys(bonus) else nullcontext():
        bonus(slices.exclude(*own_keys(bonus)))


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


def test_its_loss_falls_with_training(kind):
    env, bonus = attach(kind)
    rollout, loss = play(env), IntrinsicLoss(bonus)
    if not any(weight.requires_grad for weight in bonus.parameters()):
        assert loss(rollout).is_empty()
        return
    optimizer, history = torch.optim.Adam(loss.parameters(), lr=1e-2), []
    for _ in range(80):
        history.append(sum(x for name, x in loss(rollout).items() if name.startswith("loss_")))
        optimizer.zero_grad()
        history[-1].backward()
        optimizer.step()
    assert history[-1] < 0.7 * history[0]


@pytest.mark.slow_except(kind=["CPCReward", "DisagreementReward", "Drift", "E3BReward"])
def test_scoring_and_training_compile_as_one_graph(kind):
    env, bonus = attach(kind, update_stats=True)
    rollouts = [play(env, 8).contiguous() for _ in range(2)]
    eager = IntrinsicLoss(bonus.clone(), burn_in=2, rescore=True)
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
        attach(kind, observation_key="pixels")
    with pytest.raises(ValueError, match="already has 'reward'"):
        attach(kind, out_key="reward")[0].rollout(2)


def test_another_envs_bonus_is_refused_as_it_is_attached(kind):
    if kind is not Drift:
        with pytest.raises(
            ValueError, match=r"'observation' of shape \[3\], but this env's is \[4\]"
        ):
            GymEnv("CartPole-v1").append_transform(attach(kind)[1].clone())


@pytest.mark.parametrize("lengths", [[24], [1, 7, 16]])
def test_following_rollouts_gives_what_the_env_did_and_survives_a_state_dict(kind, lengths):
    env, bonus = attach(
        kind, noise_env(spaces.MultiDiscrete([2, 3])), normalizer=ReturnNormalizer()
    )
    rollout, scorer = play(env), bonus.clone()
    for expected in rollout.split(lengths, dim=1):
        followed = scorer.follow(expected.exclude(BONUS, RAW, *own_keys(bonus)).clone())
        for key in (BONUS, *own_keys(bonus)):
            assert_close(followed[key], expected[key], atol=1e-5, rtol=1e-4)
        saved, scorer = copy.deepcopy(scorer.state_dict()), bonus.clone()
        scorer.load_state_dict(saved)
    with pytest.raises(ValueError, match="do not continue"):
        scorer.follow(rollout[:2])


@pytest.mark.slow_except(kind=["CPCReward", "DisagreementReward", "Drift", "E3BReward"])
def test_an_env_step_compiles_as_one_graph(kind):
    rollouts = []
    for compiled in (False, True):
        torch.manual_seed(0)
        env, bonus = attach(kind, noise_env(spaces.MultiDiscrete([2, 3])))
        if compiled:
            bonus.score_step = torch.compile(bonus.score_step, fullgraph=True, backend="aot_eager")
        rollouts.append(play(env))
    assert_close(rollouts[0][BONUS], rollouts[1][BONUS])


def test_its_networks_can_be_drawn_anew_in_place(kind):
    env, bonus = attach(kind, update_stats=True)
    play(env)
    weights, twin = list(bonus.parameters()), bonus.clone()
    before = copy.deepcopy(weights)
    bonus.reset_networks()
    assert all(a is b for a, b in zip(weights, twin.parameters(), strict=True))
    assert not any(new.equal(old) for new, old in zip(weights, before, strict=True))
    assert twin.normalizer.moments.count == 0
