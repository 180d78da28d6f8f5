"""Bonuses in TorchRL's Trainer, in Gymnasium's vector envs and in Stable-Baselines3."""

import copy
import io
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.objectives import LossModule
from torchrl.trainers import ReplayBufferTrainer, Trainer

from tests import own_envs
from tests.transforms.neighbours import BONUS, TOTAL, with_bonus
from trl_explore.envs import EnvError
from trl_explore.integrations import BonusHook, VecBonus, VectorBonus
from trl_explore.integrations.sb3 import layers_of
from trl_explore.transforms import LatentWorldModelReward, RIDEReward, RNDReward
from trl_explore.transforms.bonuses import BONUSES

NAMES = [name for name, x in BONUSES.items() if not (x.reads_policy or x.reads_elapsed)]
FROZEN = {"warmup_frames": 0, "update_stats": False, "train_every": 10**9, "scale": 1.0}


class Recorded(gymnasium.Wrapper):
    """Keeps each episode's true observations and actions."""

    def __init__(self, length):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=length))
        self.episodes = []

    def reset(self, **options):
        observation, info = super().reset(**options)
        self.episodes.append(([observation], []))
        return observation, info

    def step(self, action):
        result = super().step(action)
        self.episodes[-1][0].append(result[0])
        self.episodes[-1][1].append(int(action))
        return result


def expected_for(bonus, env):
    """Each of an env's episodes, scored on its own."""
    alone, rewards = bonus.clone(), []
    alone.start_state = "initial"
    for seen, actions in (x for x in env.episodes if x[1]):
        seen, count = torch.tensor(np.array(seen)), len(actions)
        after = {"observation": seen[1:], "done": torch.zeros(count, 1, dtype=torch.bool)}
        after["reward"] = torch.ones(count, 1)
        values = {"observation": seen[:-1], "action": torch.tensor(actions), "next": after}
        rewards.append(alone(TensorDict(values, [count]).unsqueeze(0))[BONUS].flatten())
    return torch.cat(rewards)


def recorded():
    return [lambda length=length: Recorded(length) for length in (3, 5)]


def options_for(name):
    if name == "re3":
        return FROZEN | {"across_episodes": False}
    if name == "features":
        return FROZEN | {"resolution": 0.5, "rarity": 0}
    return FROZEN | ({"resolution": 0.5} if name in ("count", "ride", "noveld") else {})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_scores_true_steps_in_each_autoreset_mode(name, mode):
    inner = SyncVectorEnv(recorded(), autoreset_mode=mode)
    envs, given = VectorBonus(inner, name, **options_for(name)), [[], []]
    envs.reset(seed=0)
    for _ in range(14):
        _, rewards, terminated, truncated, info = envs.step(envs.action_space.sample())
        assert np.allclose(rewards, info["extrinsic_reward"] + info["intrinsic_reward"])
        for row, is_real in enumerate(info["extrinsic_reward"] == 1):
            given[row] += [info["intrinsic_reward"][row]] * int(is_real)
            assert is_real or rewards[row] == 0
        if mode is AutoresetMode.DISABLED and (done := terminated | truncated).any():
            envs.reset(options={"reset_mask": done})
    for own, env in zip(given, inner.envs, strict=True):
        assert_close(torch.tensor(own), expected_for(envs.online.bonus, env), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_a_vec_env_scores_true_steps(name):
    venv, given = VecBonus(inner := DummyVecEnv(recorded()), name, **options_for(name)), []
    venv.reset()
    for _ in range(14):
        _, rewards, _, infos = venv.step(np.random.randint(2, size=2))
        assert [info["extrinsic_reward"] for info in infos] == [1, 1]
        given.append(torch.tensor(rewards) - 1)
    for own, env in zip(torch.stack(given).T, inner.envs, strict=True):
        assert_close(own, expected_for(venv.online.bonus, env), atol=1e-4, rtol=1e-3)


def play(envs, steps):
    envs.reset(seed=0)
    envs.action_space.seed(0)
    return np.stack(
        [envs.step(envs.action_space.sample())[4]["intrinsic_reward"] for _ in range(steps)]
    )


@pytest.mark.parametrize("name", NAMES)
def test_it_warms_up_trains_and_freezes_on_any_observation(name):
    inner = SyncVectorEnv([lambda: own_envs.everything()] * 2)
    envs = VectorBonus(inner, name, warmup_frames=8, train_every=16, batch_size=16)
    before = copy.deepcopy(dict(envs.online.bonus.named_parameters()))
    with torch.no_grad():
        rewards = play(envs, 22)
    assert not rewards[:4].any() and rewards[4:].any() and np.isfinite(rewards).all()
    weights = dict(envs.online.bonus.named_parameters())
    assert any(not weights[x].equal(before[x]) for x in before) == (
        name not in ("count", "features", "re3")
    )
    envs.online.training, state = False, copy.deepcopy(envs.online.bonus.state_dict())
    play(envs, 12)
    after = envs.online.bonus.state_dict()
    assert all(after[key].equal(x) for key, x in state.items() if not key.startswith("carried."))


def test_its_state_restores_it_and_its_scale_follows_a_schedule():
    def make():
        envs = gymnasium.make_vec("MountainCar-v0", 4, vectorization_mode="sync")
        return VectorBonus(envs, warmup_frames=16, train_every=32, final_scale=0, decay_frames=200)

    first, second, file = make(), make(), io.BytesIO()
    play(first, 28)
    torch.save(first.online.state_dict(), file)
    second.online.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    first.online._steps.clear()
    rewards = play(second, 30)
    assert np.array_equal(play(first, 30), rewards)
    assert rewards[:21].all() and not rewards[23:].any()


def test_a_count_that_was_saved_without_statistics_warms_up_again():
    inner = SyncVectorEnv([lambda: own_envs.Room()] * 2)
    play(envs := VectorBonus(inner, "count", warmup_frames=4), 3)
    state = envs.online.state_dict()
    kept = {key: x for key, x in state["bonus"].items() if not key.startswith("view.")}
    envs.online.load_state_dict(state)
    assert envs.online.frames == 6
    envs.online.load_state_dict(state | {"bonus": kept})
    assert envs.online.frames == 0


def test_mistakes_are_named():
    envs = gymnasium.make_vec("CartPole-v1", 2)
    for make, message in (
        (lambda: VectorBonus(gymnasium.make("CartPole-v1")), "make_vec"),
        (lambda: VecBonus(envs), "VectorBonus"),
        (lambda: VectorBonus(envs, "rdn"), "must be one of lwm, rnd"),
        (lambda: VectorBonus(envs, observation_keys=["goal"]), "no entry 'goal'"),
        (lambda: VectorBonus(envs).step(np.zeros(2, int)), "[Rr]eset"),
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError, AssertionError), match=message):
            make()
    spoilt = [lambda: own_envs.Sampled(spoil=lambda seen, *rest: (seen * np.nan, *rest))]
    with pytest.raises(EnvError, match="not finite"):
        play(VectorBonus(SyncVectorEnv(spoilt)), 4)


def off_policy(env, agent=SAC, **options):
    """A model that only collects, into a buffer of one step for each env."""
    options = {"buffer_size": 2, "policy_kwargs": {"net_arch": []}} | options
    return agent("MlpPolicy", env, learning_starts=99, train_freq=1, device="cpu", **options)


def last_infos(model, steps=6):
    infos = []
    model.learn(steps, lambda seen, _: infos.append(seen["infos"]) or True)
    keys = ("extrinsic_reward", "intrinsic_reward")
    return (np.float32([info[key] for info in infos[-1]]) for key in keys)


def assert_samples_have(model, rewards):
    sampled = model.replay_buffer.sample(64, model.get_vec_normalize_env()).rewards.unique()
    assert_close(sampled, torch.tensor(rewards).unique(), atol=1e-4, rtol=1e-3)


def triple(env):
    for layer in layers_of(env):
        if isinstance(layer, VecBonus):
            layer.online.bonus.scale.fill_(3)


def icm(env, **options):
    return VecBonus(env, "icm", **FROZEN, **options)


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (icm, {}),
        (icm, {"agent": DQN}),
        (icm, {"n_steps": 3, "buffer_size": 2}),
        (lambda x: VecNormalize(icm(x)), {}),
        (lambda x: VecBonus(VecNormalize(x), "rnd", **FROZEN), {}),
        (lambda x: VecMonitor(VecFrameStack(icm(x), 3)), {}),
        (lambda x: icm(VecBonus(x, "count", **FROZEN, resolution=0.5)), {}),
    ],
)
def test_an_off_policy_agent_samples_fresh_bonuses_under_any_wrappers(wrap, options):
    env = wrap(make_vec_env("CartPole-v1" if "agent" in options else "Pendulum-v1", 2))
    model = off_policy(env, **options)
    task, bonus = last_infos(model)
    normalizer = model.get_vec_normalize_env()
    triple(env)
    fresh = task + 3 * bonus
    assert bonus.all()
    assert_samples_have(model, normalizer.normalize_reward(fresh) if normalizer is env else fresh)


def test_images_are_rescored_as_the_bonus_saw_them():
    space = gymnasium.spaces.Dict(view=gymnasium.spaces.Box(0, 255, (36, 36, 3), np.uint8))
    env = VecBonus(DummyVecEnv([lambda: own_envs.Sampled(space)] * 2), **FROZEN)
    model = DQN("MultiInputPolicy", env, learning_starts=99, train_freq=1, buffer_size=2)
    task, bonus = last_infos(model, 2)
    triple(env)
    assert_samples_have(model, task + 3 * bonus)


def test_a_saved_buffer_is_rescored_and_loses_its_bonus_in_a_plain_env():
    model = off_policy(env := icm(make_vec_env("Pendulum-v1", 2)))
    task, bonus = last_infos(model)
    model.replay_buffer = pickle.loads(pickle.dumps(model.replay_buffer))
    triple(env)
    env.rescore_replay(model)
    assert_samples_have(model, task + 3 * bonus)
    model.set_env(make_vec_env("Pendulum-v1", 2))
    assert_samples_have(model, task)


class Doubled(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, *rest = self.venv.step_wait()
        return observations, 2 * rewards, *rest


@pytest.mark.parametrize(
    ("wrap", "message", "factor"),
    [
        (lambda x, **own: VecBonus(x, "e3b", **FROZEN, **own), "E3BReward would go stale", 1),
        (lambda x, **own: Doubled(icm(x, **own)), "Doubled changes the steps", 2),
    ],
)
def test_replay_that_cannot_be_rescored_is_refused_with_advice_that_works(wrap, message, factor):
    with pytest.raises(ValueError, match=f"{message}.*rescore=False"):
        off_policy(wrap(make_vec_env("Pendulum-v1", 2))).learn(2)
    model = off_policy(env := wrap(make_vec_env("Pendulum-v1", 2), rescore=False))
    task, bonus = last_infos(model)
    triple(env)
    assert_samples_have(model, factor * (task + bonus))


@pytest.mark.parametrize("wrap", [lambda x: VecNormalize(icm(x)), lambda x: icm(VecNormalize(x))])
def test_an_eval_callback_gets_the_statistics_and_the_tasks_own_returns(wrap):
    def plain():
        return DummyVecEnv([lambda: gymnasium.make("CartPole-v1", max_episode_steps=3)])

    model, other = off_policy(wrap(plain()), DQN), VecNormalize(plain(), False, norm_reward=False)
    callback = EvalCallback(other, n_eval_episodes=1, eval_freq=4, warn=False, verbose=0)
    model.learn(4, [callback])
    assert callback.last_mean_reward == 3
    assert np.array_equal(other.obs_rms.mean, model.get_vec_normalize_env().obs_rms.mean)
    assert evaluate_policy(model, icm(plain()), 1, warn=False)[0] == 3


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_grad_mode_changes_nothing(mode):
    def rewards(mode):
        torch.manual_seed(0)
        inner = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")
        envs = VectorBonus(inner, "ride", warmup_frames=4, train_every=4, resolution=0.5)
        with mode():
            first = play(envs, 6)
        return np.concatenate([first, play(envs, 3)])

    assert np.array_equal(rewards(mode), rewards(torch.enable_grad))


class ToTorch(gymnasium.vector.VectorWrapper):
    """Like `NumpyToTorch`, which needs another package."""

    def step(self, actions):
        *arrays, info = self.env.step(actions)
        return *map(torch.tensor, arrays), info


@pytest.mark.parametrize("wrapper", [vector.DictInfoToList, ToTorch])
def test_gymnasiums_converters_may_be_inside_or_outside(wrapper):
    def rewards(wrap):
        torch.manual_seed(0)
        envs = wrap(SyncVectorEnv(recorded(), autoreset_mode="SameStep"))
        envs.reset(seed=0)
        return np.stack([envs.step(np.ones(2, int))[1] for _ in range(7)])

    inside = rewards(lambda x: VectorBonus(wrapper(x), **FROZEN))
    assert np.array_equal(inside, rewards(lambda x: wrapper(VectorBonus(x, **FROZEN))))
    assert (inside > 1).all()


class Watcher(LossModule):
    """Stands for an agent's loss, and keeps the batches that it gets."""

    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.ones(())), []

    def forward(self, batch):
        self.batches.append(batch.clone())
        return TensorDict(loss=self.weight.square())


class Argmax(torch.nn.Module):
    def forward(self, scores):
        return scores.argmax(-1)


def make_trainer(kind, on, file=None, hook_first=False, replays=False):
    env, bonus = with_bonus(kind)
    loss, hook = Watcher(), BonusHook(bonus, on=on, batch_size=12)
    choose = torch.nn.Sequential(torch.nn.Linear(4, 3), Argmax())
    policy = TensorDictModule(choose, ["observation"], ["action"])
    trainer = Trainer(
        collector=Collector(env, policy, frames_per_batch=24, total_frames=96),
        total_frames=96,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.SGD(loss.parameters(), 0.1),
        progress_bar=False,
        save_trainer_file=file,
        checkpoint=Checkpoint() if file else None,
    )
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=8)
    hooks = [ReplayBufferTrainer(buffer, flatten_tensordicts=True)] * (
        replays or on == "samples"
    ) + [hook]
    for own in reversed(hooks) if hook_first else hooks:
        own.register(trainer)
    return trainer, bonus, hook


@pytest.mark.parametrize("kind", [RNDReward, RIDEReward, LatentWorldModelReward])
@pytest.mark.parametrize("on", ["rollouts", "samples"])
def test_the_hook_trains_a_bonus_and_saves_it_with_the_trainer(kind, on, tmp_path):
    trainer, bonus, hook = make_trainer(kind, on, tmp_path / "trainer")
    first = copy.deepcopy(bonus.state_dict())
    trainer.train()
    assert any(not x.equal(first[name]) for name, x in bonus.named_parameters())
    assert f"bonus_{bonus.loss_keys[0]}" in trainer._log_dict
    if on == "samples":
        last = trainer.loss_module.batches[-1]
        assert_close(last[BONUS], bonus(last.clone())[BONUS])
        assert_close(last[TOTAL], last["next", "reward"] + last[BONUS])
    again, _, other = make_trainer(kind, on, tmp_path / "trainer")
    again.load_from_file(tmp_path / "trainer")
    assert_close(other.state_dict()["bonus"], hook.state_dict()["bonus"])
    assert_close(other.state_dict()["optimizer"]["state"], hook.state_dict()["optimizer"]["state"])


def test_the_default_hook_keeps_replay_fresh_in_either_order():
    trainer, bonus, _ = make_trainer(RNDReward, "rollouts", hook_first=True, replays=True)
    trainer.train()
    last = trainer.loss_module.batches[-1]
    assert_close(last[TOTAL], last["next", "reward"] + bonus(last.clone())[BONUS])


def test_a_hook_before_the_buffers_is_refused():
    with pytest.raises(RuntimeError, match="after the hook that samples"):
        make_trainer(RNDReward, "samples", hook_first=True)[0].train()
