"""Batches of Gymnasium's observations and actions, as the tensors that a bonus reads."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from trl_explore.envs.adapters import gym_copy, gym_spaces
from trl_explore.envs.adapters.gym_entries import entry_spec, why_unreadable
from trl_explore.envs.errors import NonFiniteError
from trl_explore.envs.user.observations import Observations
from trl_explore.envs.user.simulators import chosen_entries
from trl_explore.functional.nested import Observation
from trl_explore.modules.specs import name_of


class _Declared(gymnasium.Env):
    def __init__(self, observation_space: spaces.Space) -> None:
        self.observation_space = observation_space


class SpaceReader:
    """Read observations as ``UserEnv`` does: images as planes, and entries by their names.

    Args:
        observation_space: one env's.
        action_space: likewise.
        observation_keys: the entries to read. By default, all that are arrays or integers.
        read_as: ``"image"`` or ``"vector"`` by an entry's name, where its shape misleads.
        device: where the tensors go.
        first_env: one of the envs, if it is at hand. It shows which entries are MiniGrid's grids.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: Any,
        observation_keys: Sequence[str] | None,
        read_as: dict[str, str] | None,
        device: torch.device,
        first_env: gymnasium.Env | None,
    ) -> None:
        found = gym_copy.leaves_of(_Declared(observation_space), as_declared=True)
        if first_env is not None:
            found = [x._replace(space=gym_spaces.true_space(first_env, x.space)) for x in found]
        leaves = {leaf.path: leaf for leaf in found}
        left_out = {path: kind for path, x in leaves.items() if (kind := why_unreadable(x.space))}
        readable = [path for path in leaves if path not in left_out]
        self._leaves = [
            leaves[x] for x in chosen_entries(readable, left_out, observation_keys, None)
        ]
        self._dtypes = [gym_copy.stored_space(leaf.space).dtype for leaf in self._leaves]
        self._entries = Observations({x.path: entry_spec(x.space) for x in self._leaves}, read_as)
        if why_unreadable(action_space):
            raise ValueError(f"Actions in {action_space} cannot be read. Use a Discrete or a Box.")
        is_box = isinstance(action_space, spaces.Box)
        self._action_space, self.device = action_space, device
        self.spec, self.action_spec = self._entries.spec, entry_spec(action_space)
        self.action_spec = self.action_spec.to(torch.float32) if is_box else self.action_spec

    def observations(self, batch: Any) -> Observation:
        """Take one for each env, stacked as vector envs stack them."""
        given = {}
        for leaf, dtype in zip(self._leaves, self._dtypes, strict=True):
            values = np.asarray(leaf.value_in(batch)).reshape(-1, *leaf.space.shape)
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                row = np.argwhere(~np.isfinite(values))[0, 0]
                raise NonFiniteError(f"Env {row}: {name_of(leaf.path)!r} is not finite.")
            given[leaf.path] = torch.tensor(
                (values - getattr(leaf.space, "start", 0)).astype(dtype)
            )
        return self._entries.pack(self._entries(given)).to(self.device)

    def with_rows(self, observations: Observation, rows: dict[int, Any]) -> Observation:
        """Return a copy in which some envs' observations, each given unstacked, are replaced."""
        observations = observations.clone() if rows else observations
        for row, observation in rows.items():
            observations[row] = self.observations(observation)[0]
        return observations

    def actions(self, batch: Any) -> Tensor:
        space = self._action_space
        values = torch.as_tensor(batch).detach().reshape(-1, *space.shape)
        values = values - torch.as_tensor(getattr(space, "start", 0), device=values.device)
        return values.to(self.device, self.action_spec.dtype)
