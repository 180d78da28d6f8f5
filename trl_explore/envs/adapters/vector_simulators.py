"""A Gymnasium vector env, of arrays or of tensors, for :class:`UserEnv`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from trl_explore.envs.adapters.gym_actions import SpaceActions
from trl_explore.envs.adapters.gym_spaces import SpaceEntries, start_of
from trl_explore.envs.adapters.gym_wrappers import time_limit_of
from trl_explore.envs.checks import EnvError
from trl_explore.envs.notes import Notes, value_at
from trl_explore.envs.user.actions import random_action, random_legal_action
from trl_explore.envs.user.simulators import Outcome, Seen, Simulators, label_of
from trl_explore.functional.masks import select
from trl_explore.modules.specs import Path, name_of
from trl_explore.transforms.keys import ACTION_MASK_KEY, ELAPSED_KEY

Shown = dict[Path, Tensor]

AUTORESET_MODES = {
    "next_step": AutoresetMode.NEXT_STEP,
    "same_step": AutoresetMode.SAME_STEP,
    "disabled": AutoresetMode.DISABLED,
}
_MASK: Path = ("", "mask")  # Among the entries. No key of an observation leads there.
_TRIAL_STEPS = 8
_MOST_ENDS_IN_A_ROW = 16


def autoreset_mode_of(env: VectorEnv, default: AutoresetMode | None = None) -> AutoresetMode:
    # Gymnasium writes the mode into a dictionary that all envs of a class share, so that is last.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode")) or default
    if mode is None:
        raise ValueError(
            f"{env} does not say when it resets: set its metadata['autoreset_mode'], or in a "
            "recipe env.autoreset."
        )
    return AutoresetMode(mode)


def first_env_of(env: Any) -> Any:
    """Return a vector env's first copy, or None if that is not in this process."""
    return next(iter(getattr(env.unwrapped, "envs", ())), None)


class VectorSimulators(Simulators):
    """The copies of a vector env, to give to ``UserEnv``. Tensors stay on the env's device.

    An episode's last step holds its true last observation, and no step leads into a reset, in each
    of Gymnasium's auto-reset modes. Two kinds of env cannot allow that, and their last steps are
    marked as lost, so that a bonus leaves them out:

    - One that resets in the same step and gives no ``final_obs``. Its last step repeats the
      observation before.
    - One that resets in the next step and ignores ``reset_mask``. The step that resets it becomes
      its episode's last, which repeats the true last observation and has no reward.

    Args:
        env: the vector env, or any batched env with its attributes and methods.
        autoreset: ``"next_step"``, ``"same_step"`` or ``"disabled"``. By default it is what the env
            declares. One that declares nothing and gives tensors resets in the same step.
        max_steps: a time limit, beside the env's own. An env that cannot reset one copy keeps its
            own, and if it has none, all its copies restart together.
        fallback_max_steps: the time limit if the env declares none.
        observation_keys: the entries to read. By default, all those that are arrays or integers.
        action_mask: the entry, or else the key of ``info``, that marks the legal actions if the env
            has it. An ``action_masks()`` method serves too. With None, masks are ignored.

    Example:
        >>> import gymnasium
        >>> from trl_explore.envs import UserEnv
        >>> copies = VectorSimulators(gymnasium.make_vec("CartPole-v1", num_envs=8))
        >>> UserEnv(copies).rollout(3)["observation"].shape
        torch.Size([8, 3, 4])
    """

    action_parts: SpaceActions

    def __init__(
        self,
        env: Any,
        *,
        autoreset: str | None = None,
        max_steps: int | None = None,
        fallback_max_steps: int | None = None,
        observation_keys: Sequence[str] | None = None,
        action_mask: str | None = ACTION_MASK_KEY,
    ) -> None:
        self.vector_env, self.num_envs, self.observation_keys = env, env.num_envs, observation_keys
        self._read = SpaceEntries(env.single_observation_space, None, observation_keys, action_mask)
        self.entries, self.left_out = self._read.specs, self._read.left_out
        self.declared_dtypes = {leaf.path: str(leaf.space.dtype) for leaf in self._read.leaves}
        self.starts = {leaf.path: start_of(leaf.space) for leaf in self._read.leaves}
        self.action_parts = SpaceActions(env.single_action_space)
        self._gives_tensors = False
        if action_mask is not None or type(env) not in (SyncVectorEnv, AsyncVectorEnv):
            self._look_at_a_reset(action_mask)
        usual = AutoresetMode.SAME_STEP if self._gives_tensors else None
        self._mode = AUTORESET_MODES[autoreset] if autoreset else autoreset_mode_of(env, usual)
        self._is_mode_assumed = not autoreset and self._mode is not autoreset_mode_of(
            env, AutoresetMode.DISABLED
        )
        self.can_draw = getattr(env, "render_mode", None) == "rgb_array"
        own_limit = _time_limit(env)
        self._plan_resets(max_steps if own_limit else max_steps or fallback_max_steps, own_limit)
        self._pending_seed: int | None = None
        self._steps = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        self._forget_the_last_step()

    def _look_at_a_reset(self, mask_name: str | None) -> None:
        observations, info = self.vector_env.reset()
        first = self._read.leaves[0].value_in(observations)
        self._gives_tensors = isinstance(first, Tensor)
        self.device = first.device if self._gives_tensors else torch.device("cpu")
        self._mask_key = mask_name if self._read.mask is None and mask_name in info else None
        self._mask_method: Any = (
            _mask_method(self.vector_env) if mask_name == ACTION_MASK_KEY else None
        )
        if self._read.mask is not None:
            self.mask_source = f"the entry {name_of(self._read.mask.path)!r}"
        elif self._mask_key is not None:
            self.mask_source = f"info[{mask_name!r}]"
        elif self._mask_method is not None:
            self.mask_source = "action_masks()"
        elif mask_name not in (None, ACTION_MASK_KEY):
            raise ValueError(
                f"The action mask {mask_name!r} is neither in the observation nor in info."
            )
        self._latest = self._shown_in(observations, info, self.num_envs)

    def _plan_resets(self, limit: int | None, own_limit: int | None) -> None:
        is_same_step = self._mode is AutoresetMode.SAME_STEP
        limit = None if own_limit and (limit or 0) >= own_limit else limit
        is_gymnasiums = isinstance(self.vector_env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        needs_mask = bool(limit) or not is_same_step
        has_mask = not needs_mask or is_gymnasiums or self._honours_reset_mask()
        if self._mode is AutoresetMode.DISABLED and not has_mask:
            raise ValueError("It never resets itself, and it ignores the option reset_mask.")
        self._resets_late = self._mode is AutoresetMode.NEXT_STEP and not has_mask
        self.loses_observations = self._resets_late or (is_same_step and not is_gymnasiums)
        self._max_steps = limit if has_mask or not own_limit else None
        self._restarts_together = not has_mask and self._max_steps is not None
        self.time_limit = self._max_steps or own_limit
        self.has_time_limit = self.time_limit is not None
        remarks = {
            "It resets itself in the same step. Wherever it then gives no final_obs, the bonus "
            "leaves that step out.": self.loses_observations and is_same_step,
            "It ignores reset_mask, so each episode ends with the step that resets it, which has "
            "no reward and no bonus.": self._resets_late,
            "It declares no autoreset_mode, so that is assumed. If it is wrong, set "
            "env.autoreset.": self._is_mode_assumed,
            f"It cannot reset one copy alone, so no episode is cut at {limit} steps.": limit
            and not self._max_steps,
            f"It cannot reset one copy alone, so all restart when one reaches {limit} "
            "steps.": self._restarts_together,
        }
        self.remarks = [text for text, holds in remarks.items() if holds]

    def _honours_reset_mask(self) -> bool:
        """Move the copies away from their starts, and see whether resetting one spares the rest."""
        first = self._latest
        with torch.random.fork_rng([]):
            for _ in range(_TRIAL_STEPS):
                self._step_all(self._any_action())
                if not _same({x: y[1:] for x, y in first.items()}, self._latest, slice(1, None)):
                    break
        try:
            self._reset_some(torch.arange(self.num_envs, device=self.device) == 0)
        except Exception:  # An env may refuse an option that it does not know in any way.
            return False
        return True

    def _any_action(self) -> Tensor:
        spec = self.action_parts.spec
        if self.mask_source:
            return random_legal_action(self._latest[_MASK].cpu(), spec).to(self.device)
        return random_action(spec.expand(self.num_envs, *spec.shape)).to(self.device)

    def _forget_the_last_step(self) -> None:
        never = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self._already_reset = self._reset_in_step = never
        self._info: dict[str, Any] = {}
        self._ends_in_a_row = never.long()
        self._ends_to_tell = torch.stack([never, never])  # Terminated, and truncated.

    def seed(self, seed: int) -> None:
        self._pending_seed = seed
        self._forget_the_last_step()

    def _mask_in(self, observations: Any, info: Mapping[str, Any]) -> Any:
        if self._read.mask is not None:
            return self._read.mask.value_in(observations)
        return info[self._mask_key] if self._mask_key else self._mask_method()

    def _shown_in(
        self, observations: Any, info: Mapping[str, Any], rows: int, mask: Any = None
    ) -> Shown:
        try:
            shown = self._read.in_batch(observations)
            if self.mask_source:
                mask = self._mask_in(observations, info) if mask is None else mask
                shown[_MASK] = self._column(mask).reshape(rows, -1).bool()
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            space = " ".join(str(self.vector_env.single_observation_space).split())[:120]
            raise EnvError(f"The observation does not fit its space, {space}: {error!r}.") from None
        for path, values in shown.items():
            if len(values) != rows:
                raise EnvError(f"{label_of(path)} has {len(values)} rows, and not {rows}.")
        return shown

    def _column(self, values: Any) -> Tensor:
        own = (
            values.detach().clone()
            if isinstance(values, Tensor)
            else torch.tensor(np.asarray(values))
        )
        return own.to(self.device)

    def _seen(self, shown: Shown) -> Seen:
        entries = {path: values.clone() for path, values in shown.items()}
        mask = entries.pop(_MASK, None)
        return Seen(entries, mask)

    def reset(self, rows: Tensor) -> Seen:
        rows = rows.to(self.device)
        wanted, self._already_reset = rows & ~self._already_reset, self._already_reset & ~rows
        if wanted.all() or (rows.all() and (self._resets_late or wanted.any())):
            seed, self._pending_seed = self._pending_seed, None
            self._latest = self._shown_in(*self._reset_all(seed), self.num_envs)
            self._forget_the_last_step()
        elif wanted.any():
            self._reset_some(wanted)
        self._steps[rows] = 0
        return self._seen(self._latest)

    def _reset_all(self, seed: int | None) -> tuple[Any, dict[str, Any]]:
        return self.vector_env.reset(seed=seed)

    def _reset_some(self, rows: Tensor) -> None:
        mask = rows.clone() if self._gives_tensors else rows.numpy().copy()
        observations, info = self.vector_env.reset(options={"reset_mask": mask})
        if (count := len(self._read.leaves[0].value_in(observations))) < self.num_envs:
            fresh = self._shown_in(observations, info, count)  # Of those rows alone.
            self._latest = {x: y.index_put((rows,), fresh[x]) for x, y in self._latest.items()}
            return
        fresh = self._shown_in(observations, info, self.num_envs)
        if not _same({path: self._latest[path][~rows] for path in self.entries}, fresh, ~rows):
            raise EnvError(f"{self.vector_env} ignores reset_mask and restarted other envs too.")
        self._latest = {path: select(rows, x, self._latest[path]) for path, x in fresh.items()}

    def _step_all(self, action: Tensor) -> list[Tensor]:
        """Return the reward and the two flags."""
        actions = self.action_parts.for_all(action, as_tensors=self._gives_tensors)
        observations, *columns, self._info = self.vector_env.step(actions)
        self._latest = self._shown_in(observations, self._info, self.num_envs)
        reward, terminated, truncated = (self._column(x).reshape(self.num_envs) for x in columns)
        return [reward.float(), terminated.bool(), truncated.bool()]

    def step(self, action: Tensor) -> Outcome:
        before, (reward, terminated, truncated) = self._latest, self._step_all(action)
        shown, ended = self._latest, terminated | truncated
        lost = torch.zeros_like(ended)
        if self._mode is AutoresetMode.SAME_STEP:
            self._already_reset = ended
            if (last := self._last_observations(ended)) is None:
                last, lost = before, ended
            shown = {path: select(ended, last.get(path, x), x) for path, x in shown.items()}
        elif self._resets_late:
            lost = self._already_reset = self._ends_to_tell.any(0)
            ends, self._ends_to_tell = (
                self._ends_to_tell,
                torch.stack([terminated, truncated]) & ~lost,
            )
            (terminated, truncated), reward = ends, reward * ~lost
            if _MASK in shown:  # No action counts in the step that resets it.
                shown[_MASK] |= self._ends_to_tell.any(0).unsqueeze(1)
            shown = {path: select(lost, before[path], x) for path, x in shown.items()}
        self._steps += 1
        if self._max_steps is not None:
            is_late = self._steps >= self._max_steps
            if self._restarts_together:
                is_late = (is_late & ~ended & ~lost).any().expand_as(is_late)
            truncated = truncated | is_late
        if self._is_mode_assumed:
            self._check_that_it_resets(ended)
        self._reset_in_step = self._already_reset
        flag = lost if self.loses_observations else None
        return Outcome(self._seen(shown), reward, terminated, truncated, flag)

    def _check_that_it_resets(self, ended: Tensor) -> None:
        self._ends_in_a_row = (self._ends_in_a_row + 1) * ended
        if self._ends_in_a_row.max() > _MOST_ENDS_IN_A_ROW:
            raise EnvError(
                "A copy ends on every step, so the env does not seem to reset itself. Wrap it in "
                "one that does, or set env.autoreset."
            )

    def _last_observations(self, ended: Tensor) -> Shown | None:
        """Gymnasium has one for each copy that ended, and ManiSkill has a batch."""
        final = self._info.get("final_obs", self._info.get("final_observation"))
        if final is None:
            return None
        if getattr(final, "dtype", None) != np.dtype(object):
            return self._read.in_batch(final)
        last = {path: self._latest[path].clone() for path in self.entries}
        for row in ended.nonzero().flatten().tolist():
            for path, values in self._read.in_batch(final[row]).items():
                last[path][row] = values[0]
        return last

    def said(self, keys: Sequence[str]) -> Notes:
        notes, final = {}, self._info.get("final_info")
        for key in keys:
            column = self._numbers_in(self._info, key)
            if self._resets_late and column is not None:
                column[self._reset_in_step.cpu()] = torch.nan
            elif isinstance(final, Mapping) and (last := self._numbers_in(final, key)) is not None:
                others = torch.full_like(last, torch.nan) if column is None else column
                column = select(self._reset_in_step.cpu(), last, others)
            if column is not None:
                notes[key] = column
        return notes

    def _numbers_in(self, info: Mapping[str, Any], key: str) -> Tensor | None:
        """Beside each key, one with an underscore marks the copies that gave it."""
        if (values := value_at(info, key)) is None:
            return None
        try:
            column = self._column(values).reshape(self.num_envs, -1).double().cpu()
        except (TypeError, ValueError, RuntimeError):
            raise EnvError(f"info[{key!r}] must hold numbers for each copy.") from None
        group, dot, name = key.rpartition(".")
        if (given := value_at(info, f"{group}{dot}_{name}")) is not None:
            column[~self._column(given).bool().cpu()] = torch.nan
        return column

    def infos(self) -> list[Mapping[str, Any]]:
        gaps = self.said([ELAPSED_KEY]).get(ELAPSED_KEY, torch.empty(0))
        return [{ELAPSED_KEY: gap} for gap in gaps.nan_to_num(1).flatten().tolist()]

    def seen_in(self, observation: Any, info: Mapping[str, Any], mask: Any) -> Seen:
        if mask is None and self.mask_source == "action_masks()":
            raise EnvError("The legal actions are in action_masks(): pass action_mask=.")
        shown = self._shown_in(observation, info, 1, mask)
        return self._seen({path: values.cpu() for path, values in shown.items()})

    def own_action(self, action: Tensor) -> Any:
        return self.action_parts.for_one(action)

    def own_tensors(self, action: Tensor) -> dict[Path, Tensor]:
        return {path: x[0] for path, x in self.action_parts.tensors(action).items()}

    def draw(self) -> np.ndarray | None:
        return self._column(self.vector_env.render()[0]).cpu().numpy() if self.can_draw else None

    def close(self) -> None:
        self.vector_env.close()


def _mask_method(env: Any) -> Any:
    """Return what gives all copies' masks, if the env or each copy has ``action_masks()``."""
    if (first := first_env_of(env)) is not None and first.has_wrapper_attr("action_masks"):
        return functools.partial(env.unwrapped.call, "action_masks")
    return getattr(env, "action_masks", getattr(env.unwrapped, "action_masks", None))


def _same(expected: Shown, shown: Shown, rows: Any) -> bool:
    return all(values.equal(shown[path][rows]) for path, values in expected.items())


def _time_limit(env: Any) -> int | None:
    if (first := first_env_of(env)) is not None:
        return time_limit_of(first)
    spec = getattr(env, "spec", None)
    holders = (env.unwrapped, getattr(spec, "config", spec))  # EnvPool's spec has a config.
    limits = (
        getattr(x, y, None) for x in holders for y in ("max_episode_steps", "max_episode_length")
    )
    return next(
        (int(x) for x in limits if isinstance(x, int | np.integer) and 0 < x < 2**31 - 1), None
    )
