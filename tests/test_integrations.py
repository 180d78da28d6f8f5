"""Bonuses in TorchRL's Trainer, in Gymnasium's vector envs and in Stable-Baselines3."""

import copy
import io
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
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


@pytest.mark.parametrize(("agent", "task"), [(SAC, "Pendulum-v1"), (DQN, "CartPole-v1")])
def test_an_off_policy_agent_stores_raw_rewards_and_samples_fresh_bonuses(agent, task):
    venv = VecBonus(make_vec_env(task, 2), "icm", **FROZEN)
    model = agent("MlpPolicy", venv, learning_starts=16, buffer_size=2, device="cpu")
    venv.rescore_replay(model)
    model.learn(20)
    venv.online.bonus.scale.fill_(3)
    model.replay_buffer.reset()
    model.train_freq, infos = model.train_freq._replace(frequency=1), []
    model.learn(2, lambda seen, _: infos.extend(seen["infos"]) or True, reset_num_timesteps=False)
    stored = model.replay_buffer.rewards[0]
    sampled = model.replay_buffer.sample(64).rewards.unique()
    assert np.allclose(stored, [info["extrinsic_reward"] for info in infos])
    fresh = stored + np.float32([info["intrinsic_reward"] for info in infos])
    assert_close(sampled, torch.tensor(fresh).unique(), atol=1e-4, rtol=1e-3)
    plain = pickle.loads(pickle.dumps(model.replay_buffer)).sample(64).rewards.unique()
    assert plain.equal(torch.tensor(stored).unique())


def test_replay_that_cannot_be_rescored_is_refused():
    def wrapped(name="rnd"):
        return VecBonus(make_vec_env("Pendulum-v1"), name)

    for venv, make, message in (
        (wrapped(), lambda x: PPO("MlpPolicy", x), "off-policy"),
        (wrapped(), lambda x: SAC("MlpPolicy", x, n_steps=3, buffer_size=9), "n_steps"),
        (wrapped("e3b"), lambda x: SAC("MlpPolicy", x, buffer_size=9), "stored as given"),
        (wrapped(), lambda x: SAC("MlpPolicy", VecNormalize(x), buffer_size=9), "outermost"),
    ):
        with pytest.raises(ValueError, match=message):
            venv.rescore_replay(make(venv))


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


def make_trainer(kind, on, file=None, hook_first=False):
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
    hooks = [ReplayBufferTrainer(buffer, flatten_tensordicts=True)] * (on == "samples") + [hook]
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


def test_a_hook_before_the_buffers_is_refused():
    with pytest.raises(RuntimeError, match="after the hook that samples"):
        make_trainer(RNDReward, "samples", hook_first=True)[0].train()
