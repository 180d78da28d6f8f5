"""A user's env, converted and checked."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Unbounded

from trl_explore.envs.batched import BatchedEnv
from trl_explore.envs.errors import EnvError, NonFiniteError
from trl_explore.envs.notes import Notes
from trl_explore.envs.user.actions import Actions, random_action, random_legal_action
from trl_explore.envs.user.deferred_checks import DeferredChecks
from trl_explore.envs.user.observations import Observations
from trl_explore.envs.user.simulators import Seen, Simulators
from trl_explore.modules.specs import Path, name_of
from trl_explore.transforms.keys import ACTION_MASK_KEY, ELAPSED_KEY


class UserEnv(BatchedEnv):
    """Copies of any Gymnasium or TorchRL env, in the form that every agent and bonus takes.

    ``"observation"`` is a tensor, or a TensorDict with the env's own structure. Images are
    ``[C, H, W]``, vectors are float32 or bytes, and discrete entries count from 0. Legal actions
    are marked in ``"action_mask"``, if the env has illegal ones. A value that is not finite, or not
    in its declared range of codes, raises :class:`EnvError` before anything else sees it.

    Args:
        simulators: a :class:`GymSimulators` or a :class:`TorchRLSimulators`.
        read_as: ``"image"`` or ``"vector"`` by an entry's name, where its shape misleads.
        convert: with False, observations keep their dtypes and layouts.
        join: whether the entries become one float vector, if none is an image.
        joint_actions: whether several discrete choices are one index over their combinations.
        rescale_actions: whether continuous actions are taken in [-1, 1], and mapped to the env's
            bounds. Either way they are clipped to those.
        timed: whether ``info["elapsed"]`` is passed on as ``"elapsed"``. Without it a step takes 1.
        seed: seeds the first reset. By default it comes from torch's generator.
        device: where the tensors go.

    Example:
        >>> from trl_explore.envs import GymSimulators
        >>> env = UserEnv(GymSimulators("Blackjack-v1", num_envs=2))
        >>> env.describe()[0]
        '0: discrete with 32 values'
        >>> env.reset()["observation", "0"].shape
        torch.Size([2])
    """

    def __init__(
        self,
        simulators: Simulators,
        *,
        read_as: Mapping[str, str] | None = None,
        convert: bool = True,
        join: bool = False,
        joint_actions: bool = True,
        rescale_actions: bool = True,
        timed: bool = False,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        observations = Observations(
            simulators.entries, read_as, convert=convert, join=join, narrow=timed
        )
        actions = Actions(simulators.action_spec, joint=joint_actions, rescale=rescale_actions)
        if simulators.mask_source and not actions.sizes:
            raise ValueError(f"It has {simulators.mask_source}, but its actions are continuous.")
        super().__init__(simulators.num_envs, observations.spec, actions.spec, device)
        self.simulators, self.observations, self.actions = simulators, observations, actions
        self.rules, self.draws_apart, self._is_timed = simulators.rules, simulators.can_draw, timed
        self.grid, self.time_limit = simulators.grid, simulators.time_limit
        self._options: dict[str, Any] = {"read_as": read_as, "convert": convert, "join": join}
        self._options |= {"joint_actions": joint_actions, "rescale_actions": rescale_actions}
        self._options["timed"] = timed
        if simulators.mask_source:
            self._add_observations(**{ACTION_MASK_KEY: Binary(actions.mask_size, dtype=torch.bool)})
        if timed:
            self._add_observations(**{ELAPSED_KEY: Unbounded(1)})
        # Each copy's place, for messages. A reset is step 0.
        self._episodes, self._steps = np.zeros((2, self.num_envs), dtype=np.int64)
        self.steps_in_a_graph = simulators.has_fixed_shapes and not timed
        self._deferred, self._defers_checks = DeferredChecks(self.num_envs, self.device), False
        if self.steps_in_a_graph:
            self._prepare_for_a_graph()
        self._set_seed(seed)

    def _prepare_for_a_graph(self) -> None:
        if self.simulators.device.type != self.device.type:
            raise ValueError(
                f"The env is on {self.simulators.device} and the agent on {self.device}, so they "
                "cannot share a graph. Pass the env that device among its arguments."
            )
        self.actions.move_to(self.device)
        for entry in self.observations.entries.values():
            entry.limits = entry.limits and (entry.limits[0], entry.limits[1].to(self.device))

    @contextmanager
    def supplied_for(self, steps: int) -> Iterator[None]:
        """The checks of these steps are read together, after the last."""
        self._defers_checks = True
        try:
            yield
        finally:
            self._defers_checks = False
        self._deferred.read()

    def describe(self) -> list[str]:
        """Return a line on how each entry is read, and one on the actions."""
        source = self.simulators
        left_out = [f"{name_of(x)}: left out, as it is {y}" for x, y in source.left_out.items()]
        masked = f", masked by {source.mask_source}" if source.mask_source else ""
        return [
            *self.observations.describe(source.declared_dtypes),
            *left_out,
            f"action: {self.actions.describe()}{masked}",
        ]

    def _set_seed(self, seed: int | None) -> None:
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        # Copy i gets the seed plus i, so seeds 0 and 1 would share all copies but one.
        self.simulators.seed(int(np.random.SeedSequence(seed).generate_state(1)[0] >> 2))

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        if not self._defers_checks:
            rows = self.on_the_host(rows)
            self._episodes += rows.numpy() & (self._steps > 0)
            self._steps[rows.numpy()] = 0
        values = self._read(self.simulators.reset(rows), must_act=rows)
        if self._is_timed:
            values[ELAPSED_KEY] = torch.zeros(self.num_envs, 1, device=self.device)
        return dict(self._on_the_device(values).items())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if (active := tensordict.get("_step", None)) is not None and not active.all():
            raise NotImplementedError("All copies step together: use break_when_any_done=False.")
        action = tensordict.get("action").detach().to(self.simulators.device)
        outcome = self.simulators.step(self.actions.for_env(action))
        self._steps += not self._defers_checks
        done = outcome.terminated | outcome.truncated
        self._check_finite("the reward", outcome.reward)
        columns = {"reward": outcome.reward, "done": done}
        columns |= {"terminated": outcome.terminated, "truncated": outcome.truncated}
        if self._is_timed:
            gaps = [np.asarray(x.get(ELAPSED_KEY, 1)).item() for x in self.simulators.infos()]
            elapsed = torch.tensor(gaps or [1] * self.num_envs, dtype=torch.float32, device="cpu")
            columns[ELAPSED_KEY] = elapsed
            is_fine = elapsed.isfinite() & (elapsed >= 0)
            self._require(
                is_fine, "info['elapsed']", elapsed, "finite and not negative", NonFiniteError
            )
        values = {name: column.unsqueeze(1) for name, column in columns.items()}
        return self._on_the_device(values | self._read(outcome.seen, ~done))

    def _read(self, seen: Seen, must_act: Tensor) -> dict[str, Tensor]:
        entries = self.observations(seen.entries)
        for path, value in entries.items():
            if value.is_floating_point():
                self._check_finite(_label(path), value)
            if (limits := self.observations.entries[path].limits) is not None:
                given = seen.entries[path].long()
                is_known = (given >= limits[0]) & (given <= limits[1].to(given.device))
                self._require(is_known, _label(path), given, "within its space", EnvError)
        values = {"observation": self.observations.pack(entries)}
        if (mask := seen.mask) is not None:
            can_act = self.actions.can_act(mask)
            is_fine = can_act | ~must_act.to(mask.device)
            self._require(is_fine, "the action mask", mask, "true for some action", EnvError)
            # After an episode's last step there may be no action, and none is taken.
            values[ACTION_MASK_KEY] = self.actions.mask_for_policy(mask | ~can_act.unsqueeze(1))
        return values

    def read(self, seen: Seen) -> dict[str, Tensor]:
        """Convert and check what copies that run elsewhere show."""
        return self._read(seen, must_act=torch.ones(1, dtype=torch.bool))

    def _check_finite(self, name: str, values: Tensor) -> None:
        may_look = not (self._defers_checks or torch.compiler.is_exporting())
        if not (may_look and math.isfinite(values.sum())):  # One cheap look first.
            self._require(values.isfinite(), name, values, "finite", NonFiniteError)

    def _require(
        self, is_fine: Tensor, name: str, values: Tensor, demand: str, error: type
    ) -> None:
        if self._defers_checks:
            self._deferred.require(is_fine, f"{name} must be {demand}", error)
        elif not torch.compiler.is_exporting() and not is_fine.all():
            row, *place = (~is_fine).nonzero()[0].tolist()
            value, within = values[row][tuple(place)].tolist(), f" at {place}" if place else ""
            raise error(
                f"Env {row}, episode {self._episodes[row]}, step {self._steps[row]}: {name} is "
                f"{value}{within}, but it must be {demand}."
            )

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        if not self.simulators.mask_source:
            step = (
                TensorDict({}, self.batch_size, self.device) if tensordict is None else tensordict
            )
            return step.set("action", random_action(self.action_spec))
        if tensordict is None:
            raise ValueError("This env has illegal actions, so pass the step that holds its mask.")
        action = random_legal_action(tensordict[ACTION_MASK_KEY], self.actions.spec)
        return tensordict.set("action", action)

    @property
    def info(self) -> dict[str, np.ndarray]:
        """What the copies said beside their last step. ``_<key>`` marks those that said it."""
        infos, merged = self.simulators.infos(), {}
        for key in dict.fromkeys(key for info in infos for key in info):
            values = [info.get(key, 0) for info in infos]
            is_plain = all(np.isscalar(value) for value in values)
            merged[key] = np.array(values) if is_plain else np.fromiter(values, object)
            merged[f"_{key}"] = np.array([key in info for info in infos])
        return merged

    def said(self, keys: Sequence[str]) -> Notes:
        return self.simulators.said(keys)

    def place(self) -> Tensor:
        return self.simulators.place()

    def around(self, simulators: Simulators) -> "UserEnv":
        """Return an env that reads other copies of the same env as this one does."""
        return UserEnv(simulators, device=self.device, **self._options)

    def snapshot(self) -> dict[str, Any] | None:
        state = self.simulators.snapshot()
        place = torch.tensor(np.stack([self._episodes, self._steps]))
        return None if state is None else state | {"place": place}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        if "place" in snapshot:
            self._episodes, self._steps = snapshot["place"].numpy().copy()
        return self.simulators.restore(snapshot)

    def draw(self) -> np.ndarray | None:
        return self.simulators.draw()

    def drawing(self) -> AbstractContextManager:
        return self.simulators.drawing()

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.simulators.close()
        super().close(raise_if_closed=raise_if_closed)


def _label(path: Path) -> str:
    return f"the observation's {name_of(path)!r}" if path else "the observation"
