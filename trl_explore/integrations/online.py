"""A bonus that scores a vector env's steps as they come, and its wrapper for Gymnasium."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec

from trl_explore.envs.adapters.gym_spaces import SpaceEntries, spec_of, start_of, unreadable
from trl_explore.envs.adapters.gym_wrappers import time_limit_of
from trl_explore.envs.adapters.vector_simulators import autoreset_mode_of, first_env_of
from trl_explore.envs.batched import SpecsOnly
from trl_explore.envs.checks import NonFiniteError
from trl_explore.envs.user.observations import Observations
from trl_explore.functional.nested import Observation
from trl_explore.integrations.learner import BonusLearner
from trl_explore.modules.specs import name_of
from trl_explore.modules.standardizer import entries_with_units
from trl_explore.transforms import IntrinsicReward, ObservationView
from trl_explore.transforms.bonuses import BONUSES
from trl_explore.transforms.bonuses.inspection import dry_run
from trl_explore.transforms.keys import MASK_KEY, next_key


class VectorBonus(VectorWrapper):
    """Add a bonus to a vector env's rewards, and train it on the steps that pass.

    ``info["extrinsic_reward"]`` holds the task's own rewards, and ``info["intrinsic_reward"]`` the
    bonus. It is right in each autoreset mode: it scores an episode's true last observation, and
    never the jump to the next one's first. Wrap ``RecordEpisodeStatistics`` inside it, so that
    logged returns stay the task's.

    Args:
        env: the vector env.
        bonus: a short name, such as ``"rnd"``, or a subclass of ``IntrinsicReward``.
        **options: those of :class:`~trl_explore.integrations.online.OnlineBonus`.

    Attributes:
        online: holds the ``bonus``, its last ``losses``, ``training`` and ``state_dict()``.

    Example:
        >>> import gymnasium
        >>> envs = VectorBonus(gymnasium.make_vec("CartPole-v1", 2), "rnd", scale=0.1)
        >>> _ = envs.reset(seed=0)
        >>> envs.step(envs.action_space.sample())[4]["extrinsic_reward"]
        array([1., 1.], dtype=float32)
    """

    def __init__(
        self, env: VectorEnv, bonus: str | type[IntrinsicReward] = "rnd", **options: Any
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(
                f"VectorBonus wraps a Gymnasium vector env, but got {type(env).__name__}. Use "
                "gymnasium.make_vec, or VecBonus for Stable-Baselines3."
            )
        super().__init__(env)
        self._mode = autoreset_mode_of(env)
        spaces = (env.single_observation_space, env.single_action_space)
        self.online = OnlineBonus(bonus, env.num_envs, spaces, first_env_of(env), **options)
        self._is_resetting = np.zeros(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        rows = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        observations, info = self.env.reset(seed=seed, options=options)
        self.online.begin(observations, rows)
        self._is_resetting = self._is_resetting & ~rows
        return observations, info

    def step(self, actions: Any) -> tuple[Any, ...]:
        info: Any
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        # A wrapper inside may give tensors, or an info for each env.
        done, is_list, last = np.asarray(terminated | truncated), isinstance(info, list), {}
        for row in np.flatnonzero(done) if self._mode is AutoresetMode.SAME_STEP else ():
            last[int(row)] = info[row]["final_obs"] if is_list else info["final_obs"][row]
        bonus = self.online.score(
            actions,
            observations,
            np.asarray(rewards),
            done,
            last_observations=last,
            is_real=~self._is_resetting,
        )
        self._is_resetting = done & (self._mode is AutoresetMode.NEXT_STEP)
        added = torch.from_numpy(bonus) if torch.is_tensor(rewards) else bonus
        if is_list:
            info = list(map(with_rewards, info, rewards, added))
        else:
            masks = dict.fromkeys(("_extrinsic_reward", "_intrinsic_reward"), done | True)
            info = with_rewards(info, rewards, added) | masks
        return observations, rewards + added, terminated, truncated, info


class OnlineBonus:
    """What the Gymnasium and Stable-Baselines3 wrappers share. Both take these arguments.

    Args:
        bonus: a short name, such as ``"rnd"``, or a subclass of ``IntrinsicReward``.
        num_envs: the copies that step together.
        spaces: one copy's observation space and action space.
        first_env: one of the copies, if it is in this process.
        scale: multiplies the normalised bonus, which is about 1 a step. It is in the units of the
            rewards that the wrapped env gives.
        observation_keys: the entries of a Dict or Tuple that the bonus sees. By default, all.
        read_as: ``"image"`` or ``"vector"`` by an entry's name, where its shape misleads.
        warmup_frames: the bonus is zero for this many steps, summed over envs. Vectors are
            standardised with their statistics from then on. With 0, they keep their units.
        train_every: the steps, summed over envs, between rounds of training.
        lr: the bonus's learning rate.
        batch_size: the steps in a minibatch.
        epochs: the passes over the new steps in each round.
        device: where the bonus runs.
        **options: those of the bonus's ``from_env``, such as ``resolution`` or ``decay_frames``.

    Attributes:
        bonus: the ``IntrinsicReward``.
        losses: the means of the last round of training.
        training: set it to False to freeze the bonus's weights, statistics and schedule.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        bonus: str | type[IntrinsicReward],
        num_envs: int,
        spaces: tuple[Any, Any],
        first_env: Any,
        *,
        scale: float = 0.01,
        observation_keys: Sequence[str] | None = None,
        read_as: dict[str, str] | None = None,
        warmup_frames: int = 1024,
        train_every: int = 1024,
        lr: float = 1e-3,
        batch_size: int = 256,
        epochs: int = 1,
        device: torch.device | str = "cpu",
        **options: Any,
    ) -> None:
        kind, self.device = _kind_of(bonus), torch.device(device)
        observation_space, self._action_space = spaces
        self._entries = SpaceEntries(observation_space, first_env, observation_keys)
        self._observations = Observations(self._entries.specs, read_as)
        self._action_spec = _action_spec_of(self._action_space)
        spec, counts = self._observations.spec, "resolution" in kind.options
        standardized = entries_with_units(spec, to_count=counts) if warmup_frames else []
        view = ObservationView(spec, None, standardized, is_fixed=bool(warmup_frames))
        env = SpecsOnly(num_envs, view.spec, self._action_spec, device)
        env.time_limit = None if first_env is None else time_limit_of(first_env)
        self.bonus = kind.from_env(env, scale=scale, **options).to(device)
        self.bonus.check_settings(env)
        self.bonus.loss_keys = dry_run(self.bonus, env)
        self.bonus.view = self._view = view.to(device)
        self.learner = BonusLearner(self.bonus, lr=lr, batch_size=batch_size, epochs=epochs)
        self.warmup_frames = warmup_frames if view.standardizes else 0
        self.train_every, self.frames, self.training = train_every, 0, True
        self.losses: dict[str, float] = {}
        self._moves_statistics = self.bonus.update_stats
        self._steps: list[TensorDictBase] = []
        self._observation: Observation | None = None
        self._is_init = np.ones(num_envs, bool)

    @property
    def has_memory(self) -> bool:
        """Whether a step's bonus depends on more than the step."""
        return bool(self.bonus.state_keys or set(self.bonus.step_keys) - {("next", "reward")})

    def _read(self, observations: Any) -> Observation:
        """Convert a vector env's observations as ``UserEnv`` would."""
        given = self._entries.in_batch(observations)
        for path, values in given.items():
            if values.is_floating_point() and not values.isfinite().all():
                row = int((~values.isfinite()).nonzero()[0, 0])
                raise NonFiniteError(f"Env {row}: {name_of(path)!r} is not finite.")
        return self._observations.pack(self._observations(given)).to(self.device)

    def _read_actions(self, actions: Any) -> Tensor:
        values = torch.as_tensor(actions).detach().reshape(-1, *self._action_space.shape)
        values = values - torch.as_tensor(start_of(self._action_space), device=values.device)
        return values.to(self.device, self._action_spec.dtype)

    @torch.inference_mode(False)
    def begin(self, observations: Any, rows: np.ndarray | None = None) -> None:
        """Note a reset of all envs, or of ``rows``."""
        self._observation = self._read(observations)
        self._is_init = self._is_init | (True if rows is None else rows)

    @torch.inference_mode(False)
    def score(
        self,
        actions: Any,
        observations: Any,
        rewards: np.ndarray,
        done: np.ndarray,
        *,
        last_observations: Mapping[int, Any],
        is_real: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return each env's bonus for one step, and train if that is due.

        Args:
            actions: those taken.
            observations: what the envs show now.
            rewards: the task's.
            done: which episodes ended.
            last_observations: the ends of those episodes, for the envs that have restarted already.
            is_real: false for an env that spent this step on a reset.
        """
        if self._observation is None:
            raise RuntimeError("Reset the env after wrapping it, and before its first step.")
        if not np.isfinite(rewards).all():
            raise NonFiniteError(f"The rewards {rewards} are not all finite.")
        is_real = np.ones_like(done) if is_real is None else is_real
        shown = self._read(observations)
        columns = {"is_init": self._is_init, ("next", "done"): done | ~is_real}
        columns |= {("next", "reward"): rewards.astype(np.float32)}
        values: dict[Any, Any] = {key: torch.tensor(x).unsqueeze(1) for key, x in columns.items()}
        values |= {MASK_KEY: torch.tensor(is_real), "action": self._read_actions(actions)}
        values["observation"] = self._observation
        values["next", "observation"] = shown.clone() if last_observations else shown
        for row, last in last_observations.items():
            values["next", "observation"][row] = self._read(last)[0]
        self._observation, self._is_init = shown, done | ~is_real
        step = TensorDict(values, [len(done)], self.device).unsqueeze(1)
        with torch.autocast(self.device.type, enabled=False):
            return self._take(step, int(is_real.sum())).cpu().numpy()

    @torch.inference_mode(False)
    @torch.no_grad()
    def rescore(
        self, observations: Any, actions: Any, rewards: Any, next_observations: Any, done: Any
    ) -> np.ndarray:
        """Return the present bonus of stored steps, for a bonus that remembers no episode."""
        if self.has_memory:
            raise ValueError(
                f"{type(self.bonus).__name__} depends on the episode so far, so a step cannot be "
                "scored alone. Store its value with the step."
            )
        if self.frames < self.warmup_frames:
            return np.zeros(len(rewards), np.float32)
        after = {"observation": self._read(next_observations)}
        after |= {"reward": torch.tensor(rewards).float().view(-1, 1)}
        after |= {"done": torch.tensor(done).bool().view(-1, 1)}
        before = {"observation": self._read(observations)}
        values = {**before, "action": self._read_actions(actions), "next": after}
        steps = TensorDict(values, [len(rewards)], self.device).unsqueeze(1)
        self.bonus.update_stats = False  # They follow new steps, whose bonus is the larger.
        with torch.autocast(self.device.type, enabled=False):
            return self.bonus(steps)[next_key(self.bonus.out_key)].flatten().cpu().numpy()

    @torch.no_grad()
    def _take(self, step: TensorDictBase, frames: int) -> Tensor:
        self.bonus.update_stats = self.training and self._moves_statistics
        if self.frames < self.warmup_frames:
            if self.training:
                self.frames += frames
                self._steps.append(step)
                if self.frames >= self.warmup_frames:
                    self._end_warm_up()
            return torch.zeros(len(step))
        self.bonus.follow_rows(step)
        if self.training:
            self.frames += frames
            self.bonus.anneal(self.frames)
            self._steps.append(step)
            if len(self._steps) * len(step) >= self.train_every:
                self.losses, self._steps = self.learner.fit(torch.cat(self._steps, dim=1)), []
        return step[next_key(self.bonus.out_key)].flatten()

    def _end_warm_up(self) -> None:
        rollout, self._steps = TensorDict.cat(self._steps, dim=1), []
        self._view.update(rollout["observation"][rollout[MASK_KEY]])
        self.bonus.follow_rows(rollout)  # The episodes under way must be remembered.
        self.losses = self.learner.fit(rollout)

    def state_dict(self) -> dict[str, Any]:
        """Return the bonus's weights, statistics and optimiser, for ``torch.save``."""
        is_warm = self.frames >= self.warmup_frames
        return self.learner.state_dict() | {"frames": self.frames if is_warm else 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore those. The envs must be reset next, since their episodes are not saved."""
        statistics = self._view.state_dict(prefix="view.")
        if statistics.keys() - state["bonus"].keys():  # Saved without some, so it warms up again.
            state = state | {"bonus": state["bonus"] | statistics, "frames": 0}
        self.learner.load_state_dict(state)
        self.frames, self._steps, self._observation = state["frames"], [], None


def with_rewards(info: dict[str, Any], reward: Any, bonus: Any) -> dict[str, Any]:
    """Return ``info`` with the task's reward, and the sum of this bonus and any inside it."""
    total = info["intrinsic_reward"] + bonus if "extrinsic_reward" in info else bonus
    return {"extrinsic_reward": reward, **info, "intrinsic_reward": total}


def _action_spec_of(space: Any) -> TensorSpec:
    """A bonus only reads actions, so they keep their shape, and any ``Box`` is continuous."""
    if unreadable(space):
        raise ValueError(f"Actions in {space} cannot be read. Use a Discrete or a Box.")
    return spec_of(space).to(torch.float32) if isinstance(space, Box) else spec_of(space)


def _kind_of(bonus: Any) -> type[IntrinsicReward]:
    offered = {name: x for name, x in BONUSES.items() if not (x.reads_policy or x.reads_elapsed)}
    kind = offered.get(bonus) if isinstance(bonus, str) else bonus
    if not (isinstance(kind, type) and issubclass(kind, IntrinsicReward)):
        raise ValueError(
            f"bonus must be one of {', '.join(offered)}, or a subclass of IntrinsicReward that the "
            f"wrapper then builds, but it is {bonus if isinstance(bonus, str) else type(bonus)!r}."
        )
    return kind
