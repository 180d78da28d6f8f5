"""JAX envs with gymnax's interface, for :class:`UserEnv`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from trl_explore.envs.adapters.vector_simulators import VectorSimulators


@runtime_checkable
class GymnaxEnv(Protocol):
    """The methods that are called. The env also has ``default_params``."""

    def reset_env(self, key: Any, params: Any) -> Any: ...
    def step_env(self, key: Any, state: Any, action: Any, params: Any) -> Any: ...
    def observation_space(self, params: Any) -> Any: ...
    def action_space(self, params: Any) -> Any: ...


def import_jax() -> Any:
    """On a GPU it would otherwise take three quarters of the memory, which torch needs."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        import jax
    except ImportError as error:
        raise ImportError("This needs JAX: run `pip install jax flax`.") from error
    return jax


class GymnaxSimulators(VectorSimulators):
    """Copies of a JAX env, to give to ``UserEnv``. Their state is saved, so a run resumes exactly.

    It calls ``step_env``, and ``reset_env`` only for the copies that ended. The env's own ``step``
    would make a new world at every step.

    Args:
        env: what builds an env with gymnax's interface, or the id of one of gymnax's own.
        num_envs: how many copies.
        kwargs: values for the fields of its ``default_params``. Its constructor gets any others.
        max_steps: replaces the env's own time limit.
        **options: the other arguments of :class:`VectorSimulators`.
    """

    def __init__(
        self,
        env: Callable[..., GymnaxEnv] | str,
        num_envs: int = 1,
        *,
        kwargs: Mapping[str, Any] | None = None,
        max_steps: int | None = None,
        **options: Any,
    ) -> None:
        import_jax()
        make: Any = functools.partial(_from_gymnax, env) if isinstance(env, str) else env
        built, given = make(), dict(kwargs or {})
        params = {
            name: given.pop(name) for name in vars(built.default_params).keys() & given.keys()
        }
        copies = _Copies(make(**given) if given else built, num_envs, params, max_steps)
        super().__init__(copies, max_steps=max_steps, **options)

    def _honours_reset_mask(self) -> bool:
        return True

    def snapshot(self) -> dict[str, Any] | None:
        arrays = import_jax().tree.leaves(self.vector_env.carried)
        own = {
            "arrays": [torch.from_numpy(np.array(x)) for x in arrays],
            "steps": self._steps.clone(),
        }
        return own | {"shown": list(self._latest.values())}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        jax = import_jax()
        layout = jax.tree.structure(self.vector_env.carried)
        arrays = [jax.numpy.array(x.numpy()) for x in snapshot["arrays"]]
        self.vector_env.carried, self._pending_seed = jax.tree.unflatten(layout, arrays), None
        self._latest = dict(zip(self._latest, snapshot["shown"], strict=True))
        self._steps.copy_(snapshot["steps"])
        return True


def _from_gymnax(name: str, **kwargs: Any) -> GymnaxEnv:
    try:
        import gymnax
    except ImportError as error:
        raise ImportError("This id needs the gymnax extra: run `pip install gymnax`.") from error
    return gymnax.make(name, **kwargs)[0]


class _Copies(VectorEnv):
    """A vector env that never resets itself. A partial reset returns only its own rows.

    Attributes:
        carried: the key, each copy's state, and each copy's steps in its episode.
    """

    def __init__(self, env: Any, count: int, changes: Mapping[str, Any], limit: int | None) -> None:
        self._jax = jax = import_jax()
        known = vars(env.default_params)
        name = next((x for x in ("max_steps_in_episode", "max_timesteps") if x in known), None)
        changes = {**changes, name: limit} if name and limit else changes
        params = dataclasses.replace(env.default_params, **changes)
        self.env, self.params, self.num_envs = env, params, count
        self.max_episode_steps = int(getattr(params, name)) if name else None
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space = _as_gymnasium(env.observation_space(params))
        self.single_action_space = _as_gymnasium(env.action_space(params))
        self._step, self._restart = (
            jax.jit(x, donate_argnums=0) for x in (self._step_all, self._reset_one)
        )
        state = jax.eval_shape(env.reset_env, jax.random.PRNGKey(0), params)[1]
        states = jax.tree.map(lambda x: jax.numpy.zeros((count, *x.shape), x.dtype), state)
        self.carried = jax.random.PRNGKey(0), states, jax.numpy.zeros(count, "int32")

    def _step_all(self, carried: Any, actions: Any) -> Any:
        jax, (key, states, steps) = self._jax, carried
        keys = jax.random.split(key, self.num_envs + 1)

        def step(given: Any) -> Any:
            return self.env.step_env(*given, self.params)

        # Under `vmap` every branch runs for every copy, which on a CPU costs ten times as much.
        given, is_cpu = (keys[1:], states, actions), jax.default_backend() == "cpu"
        seen, after, reward, done, info = (
            jax.lax.map(step, given) if is_cpu else jax.vmap(step)(given)
        )
        after = jax.tree.map(lambda x, old: x.astype(old.dtype).reshape(old.shape), after, states)
        is_late = steps + 1 >= (self.max_episode_steps or 2**31 - 1)
        if not hasattr(self.env, "is_truncated"):  # Its one flag is for the time limit too.
            done &= ~is_late
        return (keys[0], after, steps + 1), (seen, reward, done, is_late & ~done, info)

    def _reset_one(self, carried: Any, row: Any) -> Any:
        jax, (key, states, steps) = self._jax, carried
        key, own = jax.random.split(key)
        seen, state = self.env.reset_env(own, self.params)
        states = jax.tree.map(lambda whole, x: whole.at[row].set(x), states, state)
        return (key, states, steps.at[row].set(0)), seen

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.carried = self._jax.random.PRNGKey(seed), *self.carried[1:]
        firsts = []
        for row in np.flatnonzero(options["reset_mask"] if options else np.ones(self.num_envs)):
            self.carried, seen = self._restart(self.carried, row)
            firsts.append(seen)
        return self._jax.tree.map(lambda *rows: np.stack(rows), *firsts), {}

    def step(self, actions: Any) -> Any:
        self.carried, results = self._step(self.carried, actions)
        return self._jax.tree.map(np.asarray, results)


def _as_gymnasium(space: Any) -> spaces.Space:
    if isinstance(space, spaces.Space):
        return space
    if (parts := getattr(space, "spaces", None)) is not None:
        if isinstance(parts, Mapping):
            return spaces.Dict({name: _as_gymnasium(part) for name, part in parts.items()})
        return spaces.Tuple(map(_as_gymnasium, parts))
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    shape = np.atleast_1d(space.shape).astype(int).tolist()
    low, high = (
        np.broadcast_to(np.asarray(x), shape).astype(space.dtype) for x in (space.low, space.high)
    )
    return spaces.Box(low, high, dtype=low.dtype.type)
