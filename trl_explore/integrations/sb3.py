"""A bonus in Stable-Baselines3."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

from trl_explore.integrations.online import OnlineBonus
from trl_explore.transforms import IntrinsicReward
from trl_explore.transforms.keys import next_key

try:
    from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
    from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
except ImportError as error:
    raise ImportError("This needs the sb3 extra: run `pip install stable-baselines3`.") from error


class VecBonus(VecEnvWrapper):
    """Add a bonus to a ``VecEnv``'s rewards, and train it on the steps that pass.

    Each ``info`` gets ``"extrinsic_reward"`` and ``"intrinsic_reward"``. ``Monitor`` is inside the
    vector env, so logged returns stay the task's. Evaluate on an env without this wrapper.

    An off-policy agent stores each reward as it was given, so a learned bonus goes stale in replay.
    :meth:`rescore_replay` prevents that.

    Args:
        venv: the vector env.
        bonus: a short name, such as ``"rnd"``, or a subclass of ``IntrinsicReward``.
        **options: those of :class:`~trl_explore.integrations.online.OnlineBonus`.

    Attributes:
        online: holds the ``bonus``, its last ``losses``, ``training`` and ``state_dict()``.

    Example:
        >>> from stable_baselines3 import PPO
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> model = PPO("MlpPolicy", VecBonus(make_vec_env("MountainCar-v0", 4), "rnd"))
    """

    def __init__(
        self, venv: VecEnv, bonus: str | type[IntrinsicReward] = "rnd", **options: Any
    ) -> None:
        if not isinstance(venv, VecEnv):
            raise TypeError(
                f"VecBonus wraps a Stable-Baselines3 VecEnv, but got {type(venv).__name__}. Use "
                "make_vec_env, or VectorBonus for a Gymnasium vector env."
            )
        super().__init__(venv)
        first = next(iter(getattr(venv.unwrapped, "envs", ())), None)
        own_spaces = (venv.observation_space, venv.action_space)
        self.online = OnlineBonus(bonus, venv.num_envs, own_spaces, first, **options)
        self._is_added = True

    def reset(self) -> Any:
        self.online.begin(observations := self.venv.reset())
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        observations, rewards, done, infos = self.venv.step_wait()
        last = {int(row): infos[row]["terminal_observation"] for row in np.flatnonzero(done)}
        bonus = self.online.score(
            self._actions, observations, rewards, done, last_observations=last
        )
        for info, reward, own in zip(infos, rewards.tolist(), bonus.tolist(), strict=True):
            info.setdefault("extrinsic_reward", reward)  # Another bonus may be inside this one.
            info["intrinsic_reward"] = info.get("intrinsic_reward", 0.0) + own
        return observations, rewards + bonus if self._is_added else rewards, done, infos

    def rescore_replay(self, model: Any) -> None:
        """Have an off-policy model store the task's rewards, and get a fresh bonus in each sample.

        Call it before ``learn``, and again after loading a model or a replay buffer. It takes a
        bonus that remembers nothing of the episode, such as ``rnd``, ``icm`` or ``disagreement``.
        """
        bonus = self.online.bonus
        buffer: Any = getattr(model, "replay_buffer", None)
        if type(buffer) not in (ReplayBuffer, DictReplayBuffer):
            raise ValueError(
                "rescore_replay needs an off-policy model with a plain replay buffer, without "
                f"n_steps or HER, but this one has {type(buffer).__name__}."
            )
        if bonus.state_keys or set(bonus.step_keys) - {("next", "reward")}:
            raise ValueError(
                f"{type(bonus).__name__} depends on the episode so far, which Stable-Baselines3's "
                "replay does not keep. Leave out rescore_replay, and its value is stored as given."
            )
        if model.get_vec_normalize_env() is not None or model.get_env() is not self:
            raise ValueError(
                "rescore_replay needs samples that are what VecBonus saw. Make it the outermost "
                "wrapper, with any VecTransposeImage inside it, and use no VecNormalize."
            )
        self._is_added, buffer.sample = False, _Rescored(buffer, self.online, model.policy)


class _Rescored:
    """A buffer's ``sample``, with the bonus added. A pickled buffer gets the plain one back."""

    def __init__(self, buffer: Any, online: OnlineBonus, policy: Any) -> None:
        self.buffer, self.online, self.policy = buffer, online, policy

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.buffer, "sample")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        sample, online = type(self.buffer).sample(self.buffer, *arguments, **options), self.online
        if online.frames < online.warmup_frames:
            return sample
        reader, actions = online.reader, sample.actions.cpu().numpy()
        if isinstance(self.policy.action_space, spaces.Box):
            actions = self.policy.unscale_action(actions)  # Replay holds them in [-1, 1].
        after = {"observation": reader.observations(_on_host(sample.next_observations))}
        after |= {"reward": sample.rewards, "done": sample.dones.bool()}
        before = {"observation": reader.observations(_on_host(sample.observations))}
        values = {**before, "action": reader.actions(actions), "next": after}
        steps = TensorDict(values, [len(actions)], reader.device).unsqueeze(1)
        online.bonus.update_stats = False  # They follow new steps, whose bonus is the larger.
        bonus = online.bonus(steps)[next_key(online.bonus.out_key)].view(-1, 1)
        return sample._replace(rewards=sample.rewards + bonus.to(sample.rewards.device))


def _on_host(observations: Any) -> Any:
    if isinstance(observations, torch.Tensor):
        return observations.cpu()
    return {key: value.cpu() for key, value in observations.items()}
