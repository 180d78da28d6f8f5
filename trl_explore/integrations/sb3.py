"""A bonus in Stable-Baselines3."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from trl_explore.envs.adapters.vector_simulators import first_env_of
from trl_explore.integrations.online import OnlineBonus, with_rewards
from trl_explore.transforms import IntrinsicReward

try:
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.buffers import ReplayBuffer
    from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.preprocessing import is_image_space
    from stable_baselines3.common.vec_env import (
        VecEnv,
        VecEnvWrapper,
        VecFrameStack,
        VecTransposeImage,
    )
except ImportError as error:
    raise ImportError("This needs the sb3 extra: run `pip install stable-baselines3`.") from error

_AS_GIVEN = "give VecBonus rescore=False to learn from each bonus as it was first given"


class VecBonus(VecEnvWrapper):
    """Add a bonus to a ``VecEnv``'s rewards, and train it on the steps that pass.

    Each ``info`` gets ``"extrinsic_reward"`` and ``"intrinsic_reward"``. ``Monitor`` is inside the
    vector env, so logged returns stay the task's. ``evaluate_policy`` and callbacks that step this
    env get the task's rewards alone.

    An off-policy agent gets the bonus of the present weights in each sample from its replay buffer.

    Args:
        venv: the vector env.
        bonus: a short name, such as ``"rnd"``, or a subclass of ``IntrinsicReward``.
        rescore: with False, an off-policy agent learns from each bonus as it was first given.
        **options: those of :class:`~trl_explore.integrations.online.OnlineBonus`.

    Attributes:
        online: holds the ``bonus``, its last ``losses``, ``training`` and ``state_dict()``.

    Example:
        >>> from stable_baselines3 import PPO
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> model = PPO("MlpPolicy", VecBonus(make_vec_env("MountainCar-v0", 4), "rnd"))
    """

    def __init__(
        self,
        venv: VecEnv,
        bonus: str | type[IntrinsicReward] = "rnd",
        *,
        rescore: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(venv, VecEnv):
            raise TypeError(
                f"VecBonus wraps a Stable-Baselines3 VecEnv, but got {type(venv).__name__}. Use "
                "make_vec_env, or VectorBonus for a Gymnasium vector env."
            )
        super().__init__(venv)
        own_spaces = (venv.observation_space, venv.action_space)
        self.online = OnlineBonus(bonus, venv.num_envs, own_spaces, first_env_of(venv), **options)
        self._rescores = rescore
        self._replay: FreshReplay | None = None

    def reset(self) -> Any:
        self.online.begin(observations := self.venv.reset())
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        model, callback, is_evaluation = _caller()
        is_collecting = model is not None and self in layers_of(model.get_env())
        if is_collecting and model.get_vec_normalize_env() is not None:
            _line_up_evaluations(callback, model.get_env())
        is_stored = is_collecting and getattr(model, "replay_buffer", None) is not None
        if is_stored:
            self.rescore_replay(model)
        observations, rewards, done, infos = self.venv.step_wait()
        last = {int(row): infos[row]["terminal_observation"] for row in np.flatnonzero(done)}
        scale = self.online.bonus.scale.item()
        bonus = self.online.score(
            self._actions, observations, rewards, done, last_observations=last
        )
        if is_stored and self._replay is not None:
            self._replay.expect(observations, rewards, bonus, scale)
        infos = list(map(with_rewards, infos, rewards.tolist(), bonus.tolist()))
        return observations, rewards if is_evaluation else rewards + bonus, done, infos

    def rescore_replay(self, model: Any) -> None:
        """Give an off-policy model a fresh bonus in each sample, from now on.

        The model's first step in this env does that. Call it to sample a loaded buffer before then.
        """
        if (buffer := getattr(model, "replay_buffer", None)) is None:
            raise ValueError("rescore_replay needs an off-policy model, with a replay buffer.")
        if self._replay is None or not self._replay.serves(buffer):
            self._replay = FreshReplay(self, model, rescore=self._rescores)


def _caller() -> tuple[Any, Any, bool]:
    """Return the model that is collecting, its callback, and whether this is an evaluation.

    Stable-Baselines3 tells an env nothing of its model, so this looks among the calling functions.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        if code is evaluate_policy.__code__ or isinstance(owner, BaseCallback):
            return None, None, True
        if isinstance(owner, BaseAlgorithm):
            return owner, frame.f_locals.get("callback"), False
    return None, None, False


class _InPlaceOfBonus(VecEnvWrapper):
    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        return self.venv.step_wait()


def _line_up_evaluations(callback: Any, env: VecEnv) -> None:
    """``EvalCallback`` copies ``VecNormalize``'s statistics only between equally deep wrappers."""
    if callback is None:
        return
    for inner in (*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)):
        _line_up_evaluations(inner, env)
    for depth, layer in enumerate(layers_of(env) if isinstance(callback, EvalCallback) else ()):
        theirs = layers_of(callback.eval_env)
        is_lacking = depth < len(theirs) and not isinstance(
            theirs[depth], VecBonus | _InPlaceOfBonus
        )
        if isinstance(layer, VecBonus) and is_lacking:
            holder, name = (theirs[depth - 1], "venv") if depth else (callback, "eval_env")
            setattr(holder, name, _InPlaceOfBonus(theirs[depth]))


def layers_of(env: Any) -> list[Any]:
    """Return a vector env's wrappers from the outside in, and then the env itself."""
    return [env, *layers_of(env.venv)] if isinstance(env, VecEnvWrapper) else [env]


class FreshReplay:
    """Note the bonus in each reward that a model stores, and swap it for a fresh one in samples.

    Args:
        wrapper: a ``VecBonus`` among the wrappers of the model's env.
        model: an off-policy model.
        rescore: with False, each bonus stays as it was given.
    """

    def __init__(self, wrapper: VecBonus, model: Any, *, rescore: bool) -> None:
        self._buffer, self._model, self._wrapper = model.replay_buffer, model, wrapper
        bonus, layers = wrapper.online.bonus, layers_of(model.get_env())
        if wrapper not in layers:
            raise ValueError("This VecBonus is not among the wrappers of the model's env.")
        if isinstance(self._buffer, HerReplayBuffer) or not isinstance(self._buffer, ReplayBuffer):
            raise ValueError(
                f"{type(self._buffer).__name__} makes its samples' rewards in its own way, so they "
                "would lack the bonus. Use the model's default replay buffer."
            )
        has_memory = wrapper.online.has_memory
        if rescore and has_memory and wrapper.online.learner.optimizer is not None:
            raise ValueError(
                f"{type(bonus).__name__} would go stale in replay: it learns, and it depends on "
                "the episode so far, which Stable-Baselines3 does not keep. Use rnd, icm, "
                f"disagreement or count, or an on-policy agent, or {_AS_GIVEN}."
            )
        self._rescores, self._rescales = rescore and not has_memory, rescore
        # Replay holds what went into a `VecNormalize`, or else what came out of the last wrapper.
        normalizer, place = model.get_vec_normalize_env(), layers.index(wrapper)
        self._normalizer = normalizer if normalizer in layers[place:] else None
        self._outside = layers[0 if normalizer is None else layers.index(normalizer) : place]
        self._depth = sum(isinstance(x, VecBonus) for x in layers[place + 1 :])
        # Each step's bonus and its scale. They stay with the buffer when that is saved.
        own, empty = vars(self._buffer), np.zeros((2, *self._buffer.rewards.shape), np.float32)
        self._given, self._scales = own.setdefault("bonuses", {}).setdefault(self._depth, empty)
        self._expected: tuple[Any, ...] | None = None
        for name in ("add", "_get_samples"):
            if not isinstance(own.get(name), _Hooked):
                own[name] = _Hooked(self._buffer, name)
            own[name].owners[self._depth] = self

    def serves(self, buffer: Any) -> bool:
        return self in getattr(buffer.add, "owners", {}).values()

    def expect(self, observations: Any, rewards: Any, bonus: np.ndarray, scale: float) -> None:
        """Note the step that the model is about to store."""
        self._expected = observations, rewards, bonus, scale

    def add(
        self,
        add: Callable,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: Any,
    ) -> None:
        expected, self._expected, bonus, scale = self._expected, None, 0, 0
        if expected is not None:
            shown, task_reward, bonus, scale = expected
            if self._normalizer is not None:  # The model took the reward from inside the bonus.
                reward = reward + bonus
            if self._rescores:
                self._check(next_obs, shown, ~done, np.allclose(reward, task_reward + bonus))
        self._given[self._buffer.pos], self._scales[self._buffer.pos] = bonus, scale
        add(obs, next_obs, action, reward, done, infos)

    def _check(self, stored: Any, shown: Any, goes_on: np.ndarray, has_our_reward: bool) -> None:
        """Refuse a wrapper outside the bonus that changed the step in a way that is not undone."""
        seen, ours = (x if isinstance(x, dict) else {"": x} for x in (self._as_seen(stored), shown))
        is_same = all(
            key in seen and np.array_equal(seen[key][goes_on], x[goes_on])
            for key, x in ours.items()
        )
        has_more_bonuses = any(isinstance(x, VecBonus) for x in self._outside)
        if not (is_same and (has_our_reward or has_more_bonuses or not self._outside)):
            names = " or ".join(type(x).__name__ for x in self._outside) or "A wrapper"
            raise ValueError(
                f"{names} changes the steps after VecBonus, so they cannot be scored again in "
                f"replay. Put it inside VecBonus, or {_AS_GIVEN}."
            )

    def _as_seen(self, observations: Any) -> Any:
        """Return stored observations as the bonus saw them."""
        for layer in self._outside:
            observations = _undone(layer, layer.venv.observation_space, observations)
        normalizer = self._normalizer
        return observations if normalizer is None else normalizer.normalize_obs(observations)

    def _get_samples(self, get_samples: Callable, batch_inds: np.ndarray, env: Any = None) -> Any:
        """The buffer picks each sample's env in here, so these rows are refreshed for all envs."""
        buffer = self._buffer
        rows = batch_inds[:, None] + np.arange(getattr(buffer, "n_steps", 1))
        rows = np.unique(rows % buffer.size())
        stored, fresh = buffer.rewards[rows], self._fresh(rows)
        if self._normalizer is not None:  # The sample is about to be normalised.
            fresh = self._normalizer.unnormalize_reward(fresh)
        buffer.rewards[rows] = stored - self._given[rows] + fresh
        try:
            return get_samples(batch_inds, env)
        finally:
            buffer.rewards[rows] = stored

    def _fresh(self, rows: np.ndarray) -> np.ndarray:
        buffer, online, given = self._buffer, self._wrapper.online, self._given[rows]
        if self._wrapper not in layers_of(self._model.get_env()):  # It has moved to another env.
            return np.zeros_like(given)
        if not self._rescales:
            return given
        if not self._rescores:
            scales = self._scales[rows]
            return given * online.bonus.scale.item() / np.where(scales == 0, 1, scales)
        before, actions = _steps(buffer.observations, rows), _steps(buffer.actions, rows)
        if isinstance(self._model.action_space, spaces.Box):
            actions = self._model.policy.unscale_action(actions)  # Replay holds them in [-1, 1].
        if buffer.optimize_memory_usage:
            after = _steps(buffer.observations, (rows + 1) % buffer.buffer_size)
        else:
            after = _steps(buffer.next_observations, rows)
        rewards, done = (buffer.rewards[rows] - given).flatten(), buffer.dones[rows].flatten() > 0
        if self._normalizer is not None:
            rewards = self._normalizer.normalize_reward(rewards)
        fresh = online.rescore(self._as_seen(before), actions, rewards, self._as_seen(after), done)
        # To save memory, an episode's last observation gives way to the next one's first.
        return np.where(done & buffer.optimize_memory_usage, 0, fresh).reshape(given.shape)


class _Hooked:
    """A buffer's method, inside that of each ``FreshReplay``. A pickle gets the plain one back."""

    def __init__(self, buffer: Any, name: str) -> None:
        self.buffer, self.name, self.plain = buffer, name, getattr(buffer, name)
        self.owners: dict[int, FreshReplay] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.buffer, self.name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        method = self.plain
        for owner in self.owners.values():
            method = functools.partial(getattr(owner, self.name), method)
        return method(*arguments, **options)


def _steps(column: Any, rows: np.ndarray) -> Any:
    if isinstance(column, dict):
        return {key: _steps(x, rows) for key, x in column.items()}
    return column[rows].reshape(-1, *column.shape[2:])


def _undone(layer: Any, space: Any, observations: Any) -> Any:
    """Return the observations in ``space`` that went into one of the usual wrappers."""
    if isinstance(observations, dict) and isinstance(space, spaces.Dict):
        return {key: _undone(layer, space.get(key), x) for key, x in observations.items()}
    if isinstance(layer, VecTransposeImage) and not layer.skip and is_image_space(space):
        return np.moveaxis(observations, 1, -1)
    if isinstance(layer, VecFrameStack):  # The newest frame is the last, on whichever axis.
        return observations[(..., *(slice(-side, None) for side in space.shape))]
    return observations
