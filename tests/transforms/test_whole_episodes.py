"""Each memory, at its default size, against an exact reference on long episodes of real envs."""

import warnings
from collections import Counter

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import Bounded, Categorical, Unbounded
from torchrl.envs import GymEnv, StepCounter

from trl_explore import transforms as T
from trl_explore.envs import Atari, GymSimulators, Labyrinth, UserEnv
from trl_explore.envs.batched import SpecsOnly
from trl_explore.testing.contract import NoiseEnv
from trl_explore.transforms.bonuses.inspection import dry_run
from trl_explore.transforms.keys import time_limit

RAW = ("next", "intrinsic_reward_raw")


def episode_of(seen, action=None):
    """Return one env's unfinished episode through the observations ``seen``."""
    steps = len(seen) - 1
    after = {"observation": seen[1:], "done": torch.zeros(steps, 1, dtype=torch.bool)}
    action = torch.zeros(steps, dtype=torch.long) if action is None else action
    values = {"observation": seen[:-1], "action": action, "next": after}
    return TensorDict(values, [steps]).unsqueeze(0)


def followed(bonus, episode, key=RAW):
    return torch.cat([bonus.follow(x.clone())[key] for x in episode.split(256, 1)], 1).flatten()


@pytest.fixture(scope="module")
def cheetah():
    """A whole episode of 1,000 steps, played twice over without a reset."""
    env = UserEnv(GymSimulators("HalfCheetah-v5", max_steps=2000), seed=0)
    simulator = GymEnv("HalfCheetah-v5")._env
    simulator.reset(seed=0)
    actions = 2 * torch.rand(1000, 6, generator=torch.Generator().manual_seed(0)) - 1
    seen = torch.stack([torch.tensor(simulator.step(x.numpy())[0]).float() for x in actions])
    return env, episode_of(torch.cat([seen, seen, seen[:1]]), actions.repeat(2, 1))


def visits(keys, first=()):
    counts, earlier = Counter(first), []
    for key in keys:
        earlier.append(counts[key])
        counts[key] += 1
    return torch.tensor(earlier)


@pytest.mark.parametrize("kind", [T.EpisodicCountReward, T.RIDEReward, T.NovelDReward])
def test_counts_are_those_of_a_dictionary(cheetah, kind):
    env, episode = cheetah
    bonus = kind.from_env(env, resolution=0.1)
    keys = [tuple(x) for x in (episode["next", "observation"][0] / 0.1).round().tolist()]
    earlier = visits(keys, () if kind is T.EpisodicCountReward else keys[-1:])
    expected = (earlier == 0).float() if kind is T.NovelDReward else (earlier + 1.0).rsqrt()
    found = followed(bonus, episode, ("next", bonus.factor_key))
    assert (found <= expected + 1e-6).all() and found.sum() > 0.99 * expected.sum()


def test_features_are_those_of_a_set(cheetah):
    env, episode = cheetah
    had, expected = set(), 0.0
    for bins in (episode["next", "observation"][0] / 0.1).round().tolist():
        weights = dict.fromkeys(bins, 1.0) | dict.fromkeys(enumerate(bins), 0.1)
        expected += sum(weight for key, weight in weights.items() if key not in had)
        had |= weights.keys()
    bonus = T.FeatureCountReward.from_env(env, resolution=0.1, rarity=0)
    assert followed(bonus, episode).sum() == pytest.approx(expected, rel=0.01)


@torch.no_grad()
@pytest.mark.parametrize("kind", [T.ETDReward, T.DEIRReward, T.NGUReward, T.RE3Reward])
def test_the_memory_of_embeddings_reaches_back_to_the_first_step(cheetah, kind):
    env, episode = cheetah
    options = {"neighbours": 1} if kind in (T.NGUReward, T.RE3Reward) else {}
    options |= {} if kind is T.RE3Reward else {"refresh": 0}
    bonus = kind.from_env(env, embedding_size=8, **options)
    first, second = followed(bonus, episode, ("next", bonus.factor_key)).view(2, -1)
    if kind is T.NGUReward:  # One neighbour at no distance.
        assert_close(second, torch.full_like(second, 1 / 1.001))
    else:
        assert second.max() < 0.02 * first.mean()
    if kind is T.RE3Reward:
        before, after = (
            bonus.encoder(x["observation"][0, :999]) for x in (episode, episode["next"])
        )
        apart = torch.cdist(after.double(), before.double()) + torch.full((999, 999), 1e9).triu(1)
        assert_close(first[:999], apart.amin(1).log1p().float(), atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_e3b_is_a_plain_solve(cheetah):
    env, episode = cheetah
    bonus = T.E3BReward.from_env(env, embedding_size=8)
    z = bonus.encoder(episode["next", "observation"][0]).double()
    outer = z.unsqueeze(2) * z.unsqueeze(1)
    covariances = 0.1 * torch.eye(8) + outer.cumsum(0) - outer
    expected = (z * torch.linalg.solve(covariances, z)).sum(1).float()
    expected[0] = 0
    assert_close(followed(bonus, episode), expected, atol=1e-5, rtol=1e-3)


def test_the_time_limit_is_found_wherever_it_is_declared():
    assert time_limit(GymEnv("CartPole-v1")) == 500
    assert time_limit(GymEnv("CartPole-v1").append_transform(StepCounter(20))) == 20
    assert time_limit(UserEnv(GymSimulators("MountainCar-v0"))) == 200
    assert time_limit(Labyrinth(max_steps=70)) == 70
    assert time_limit(NoiseEnv()) is None


def test_a_memory_holds_five_minutes_of_atari():
    env = Atari("Pong", num_envs=1)
    assert T.DEIRReward.from_env(env).store.size >= 4500
    assert T.EpisodicCountReward.from_env(env).store.size >= 8 * 4500


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        (T.EpisodicCountReward, "capacity"),
        (T.FeatureCountReward, "capacity"),
        (T.DEIRReward, "memory_size"),
    ],
)
def test_a_memory_says_so_when_it_fills_and_a_loaded_one_keeps_its_size(kind, key):
    bonus, steps = kind.from_env(NoiseEnv(), **{key: 64}), episode_of(torch.rand(101, 4))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bonus.follow(steps[:, :2].clone())
        bonus.follow(steps[:, 2:90].clone())
    with pytest.warns(UserWarning, match=f"memory is full, .* Raise {key} from 64"):
        loaded = kind.from_env(NoiseEnv())
        loaded.load_state_dict(bonus.state_dict())
        assert_close(*(x.follow(steps[:, 90:].clone())[RAW] for x in (bonus, loaded)))


CORRIDOR = torch.arange(1000.0)


@pytest.mark.parametrize(
    "walk",
    [
        torch.stack([CORRIDOR, 0 * CORRIDOR], 1),
        torch.stack([0.37 * CORRIDOR, 0 * CORRIDOR], 1),
        torch.stack([CORRIDOR.clamp(max=19), 1e-7 * (CORRIDOR - 19).relu()], 1),
        torch.stack([CORRIDOR, 0 * CORRIDOR], 1).long() + 2**60,
    ],
    ids=["whole", "never reached", "never varied", "large integers"],
)
def test_a_count_sees_where_random_play_did_not_go(walk):
    spec = Unbounded(2, dtype=walk.dtype)
    bonus = T.EpisodicCountReward(resolution=0.1, capacity=2**18)
    bonus.view = T.ObservationView(spec, is_fixed=True)
    bonus.view.update(walk[:20])
    assert followed(bonus, episode_of(walk)).eq(1).all()


def test_close_measurements_still_share_a_bin():
    view = T.ObservationView(Unbounded(1), is_fixed=True)
    view.update(torch.tensor([[-10.0], [10.0]]))
    bins = view.binned(torch.tensor([[0.1], [0.4], [0.6], [500.1], [500.4], [500.6]]), 0.1)
    assert bins.flatten().tolist() == [0, 0, 1, 500, 500, 501]


def test_a_count_overlooks_white_noise_until_it_leaves_its_range():
    steps = torch.arange(32.0).expand(32, 32)
    entries = {
        "noise": 1e3 * torch.randn(32, 32),
        "die": torch.randint(6, (32, 32)) + 0.5,
        "walk": torch.randn(32, 32).cumsum(1),
        "clock": steps / 7,
        "flash": (steps == 5) / 3,
        "parity": steps % 2 / 3,
    }
    play, view = torch.stack(list(entries.values()), 2), T.ObservationView(Unbounded(6))
    view.update(play)
    view.shrink_noise(play)
    is_blank = (view.binned(play, 0.1) == 0).float().mean((0, 1)) > 0.99
    assert is_blank.tolist() == [name in ("noise", "die") for name in entries]
    assert view.binned(torch.full((6,), 8000.5), 0.1)[0] == 1


def test_a_network_sees_any_change_in_an_entry_that_never_varied():
    view = T.ObservationView(Bounded(0, 1000, (2,)), is_fixed=True)
    view.update(torch.tensor([[0.0, 0.0], [2.0, 0.0]]))
    assert_close(view(torch.tensor([[2.0, 0.0], [2.0, 1.0]])), torch.tensor([[1, 0], [1, 1.001]]))


def test_a_lifelong_count_does_not_wrap_around():
    bonus = T.EpisodicCountReward(lifelong=True, capacity=8)
    bonus.lasting["counts"].fill_(2**30)
    assert followed(bonus, episode_of(torch.zeros(9, 1))).gt(0).all()
    assert bonus.lasting["counts"].max() == 2**30


@pytest.mark.parametrize(
    "make", [T.FeatureCountReward, lambda: T.EpisodicCountReward(lifelong=True, capacity=512)]
)
def test_what_outlasts_episodes_is_shared_saved_safe_from_evaluation_and_cleared(make):
    bonus, steps = make(), episode_of(torch.arange(9).view(9, 1))
    new = followed(bonus.clone(), steps)
    (loaded := make()).load_state_dict(bonus.state_dict())
    seen_once = followed(bonus.for_evaluation(), steps)
    assert (
        seen_once < followed(bonus.for_evaluation(), episode_of(9 + steps["action"].T))[0]
    ).all()
    for other in (bonus.for_evaluation(), loaded, bonus.clone()):
        assert_close(followed(other, steps), seen_once)
    bonus.reset_networks()
    assert_close(followed(bonus.clone(), steps), new)


def test_ngus_mean_distance_moves_if_any_clone_moves_statistics():
    bonus = T.NGUReward.from_env(NoiseEnv(), neighbours=1)
    acting = bonus.clone()
    acting.update_stats = False
    steps = acting.follow(episode_of(seen := torch.rand(3, 4)))
    assert bonus.distance_moments.count == 0
    bonus(steps)
    apart = torch.cdist(*[bonus.encoder(seen)] * 2).square().detach()
    expected = (apart[1, 0] + apart[2, :2].min()) / 2
    assert_close(bonus.distance_moments.mean.float(), expected.view(1), atol=1e-6, rtol=1e-3)


class WithALayer(T.IntrinsicReward):
    def __init__(self, layer):
        super().__init__()
        self.network = nn.Sequential(nn.Flatten(0, 1), layer)

    def encode(self, observation, action, next_observation):
        return {"size": self.network(observation).norm(dim=1).view(observation.shape[:2])}

    def step(self, inputs, state):
        return T.BonusStep(inputs["size"], {}, state)


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(4), nn.Dropout])
def test_a_layer_that_eval_mode_would_switch_off_is_refused(make):
    env = SpecsOnly(1, Unbounded(4), Categorical(2), "cpu")
    with pytest.raises(ValueError, match=r"network\.1 is a .* LayerNorm"):
        dry_run(WithALayer(make()), env)
    assert dry_run(WithALayer(make().eval()), env) == []


@pytest.mark.parametrize("kind", [T.RNDReward, T.E3BReward, T.ICMReward])
def test_batch_norm_in_any_given_encoder_follows_the_observations(kind):
    encoder = nn.Sequential(nn.BatchNorm1d(4, momentum=1.0), nn.Linear(4, 8))
    bonus = kind.from_env(
        NoiseEnv(), encoder=encoder, **{"whiten": False} if kind is T.RNDReward else {}
    )
    dry_run(bonus, NoiseEnv())
    bonus.follow(episode_of(7 + 0.01 * torch.randn(9, 4)))
    assert_close(encoder[0].running_mean, torch.full((4,), 7.0), atol=0.05, rtol=0)
