"""A bonus in Stable-Baselines3."""

import inspect
from typing import Any

import numpy as np

from trl_explore.integrations.online import OnlineBonus, with_rewards
from trl_explore.transforms import IntrinsicReward

try:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

    from trl_explore.integrations.sb3_replay import FreshReplay, layers_of
except ImportError as error:
    raise ImportError("This needs the sb3 extra: run `pip install stable-baselines3`.") from error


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
        first = next(iter(getattr(venv.unwrapped, "envs", ())), None)
        own_spaces = (venv.observation_space, venv.action_space)
        self.online = OnlineBonus(bonus, venv.num_envs, own_spaces, first, **options)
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
