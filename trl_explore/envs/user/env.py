"""The one reader of outside envs, which converts and checks what they give."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Unbounded

from trl_explore.envs.batched import BatchedEnv, spread_seeds
from trl_explore.envs.checks import Checks, NonFiniteError
from trl_explore.envs.notes import Notes
from trl_explore.envs.user.actions import Actions, random_action, random_legal_action
from trl_explore.envs.user.observations import Observations
from trl_explore.envs.user.simulators import Seen, Simulators, label_of
from trl_explore.modules.specs import name_of
from trl_explore.transforms.keys import ACTION_MASK_KEY, ELAPSED_KEY, LOST_KEY


class UserEnv(BatchedEnv):
    """Copies of any Gymnasium or TorchRL env, in the form that every agent and bonus takes.

    ``"observation"`` is a tensor, or a TensorDict with the env's own structure. Images are
    ``[C, H, W]``, and discrete entries count from 0. Vectors are float32 or bytes, or int64 where
    float32 would merge their integers. Legal actions are marked in ``"action_mask"``, if the env
    has illegal ones. A value that is not finite, or not in its declared range of codes, raises
    :class:`EnvError` before anything else sees it. If the simulator can lose an episode's last
    observation, ``"observation_lost"`` marks those steps, which repeat the one before.

    Args:
        simulators: such as a :class:`GymSimulators` or a :class:`TorchRLSimulators`.
        read_as: ``"image"``, ``"grid"``, ``"categories"``, ``"text"``, ``"vector"`` or ``"array"``
            by an entry's name, where its spec misleads, or one of them for all entries. An array
            keeps its dtype and layout.
        join: whether the entries become one float vector, if none is an image.
        exact_integers: with False, no integer ``Box`` is taken for ids or text unless it is a small
            grid of few codes, and vectors are float32 even where that merges their integers.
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
        read_as: Mapping[str, str] | str | None = None,
        join: bool = False,
        exact_integers: bool = True,
        joint_actions: bool = True,
        rescale_actions: bool = True,
        timed: bool = False,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        reading: Any = {"read_as": read_as, "join": join, "exact_integers": exact_integers}
        names, parts = simulators.observation_keys, simulators.action_parts
        observations = Observations(simulators.entries, names=names, narrow=timed, **reading)
        actions = Actions(
            parts.spec, joint=joint_actions, rescale=rescale_actions, rounded=parts.rounded
        )
        if simulators.mask_source and not actions.sizes:
            raise ValueError(
                f"It has {simulators.mask_source}, but its actions are continuous, or partly so. "
                "To ignore the mask, set env.action_mask=null."
            )
        super().__init__(simulators.num_envs, observations.spec, actions.spec, device)
        self.simulators, self.observations, self.actions = simulators, observations, actions
        self.rules, self.draws_apart, self._is_timed = simulators.rules, simulators.can_draw, timed
        self.grid, self.time_limit = simulators.grid, simulators.time_limit
        self.info_keys = simulators.info_keys
        self._options = reading | {"timed": timed}
        self._options |= {"joint_actions": joint_actions, "rescale_actions": rescale_actions}
        if simulators.mask_source:
            self._add_observations(**{ACTION_MASK_KEY: Binary(actions.mask_size, dtype=torch.bool)})
        if timed:
            self._add_observations(**{ELAPSED_KEY: Unbounded(1)})
        if simulators.loses_observations:
            self._add_observations(**{LOST_KEY: Binary(1, dtype=torch.bool)})
        self._checks = Checks(self.num_envs, self.device)
        self.steps_in_a_graph = simulators.has_fixed_shapes and not timed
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
            entry.move_to(self.device)

    @contextmanager
    def supplied_for(self, steps: int) -> Iterator[None]:
        """The checks of these steps are read together, after the last."""
        with self._checks.deferred():
            yield

    def describe(self) -> list[str]:
        """Return a line on how each entry is read, and one on the actions."""
        source = self.simulators
        left_out = [f"{name_of(x)}: left out, as it is {y}" for x, y in source.left_out.items()]
        masked = f", masked by {source.mask_source}" if source.mask_source else ""
        return [
            *self.observations.describe(source.declared_dtypes),
            *left_out,
            f"action: {self.actions.describe()}{source.action_parts.describe()}{masked}",
            *source.remarks,
        ]

    def _set_seed(self, seed: int | None) -> None:
        self.simulators.seed(int(spread_seeds(seed, 1)[0] >> 2))

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        if not self._checks.are_deferred:
            rows = self.on_the_host(rows)
            self._checks.count_reset(rows.numpy())
        values = self.read(self.simulators.reset(rows), must_act=rows)
        if self._is_timed:
            values[ELAPSED_KEY] = torch.zeros(self.num_envs, 1, device=self.device)
        if self.simulators.loses_observations:
            values[LOST_KEY] = torch.zeros(self.num_envs, 1, dtype=torch.bool, device=self.device)
        return dict(self._on_the_device(values).items())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = self._action_of_all(tensordict).to(self.simulators.device)
        outcome = self.simulators.step(self.actions.for_env(action))
        self._checks.count_step()
        done = outcome.terminated | outcome.truncated
        self._checks.require_finite("the reward", outcome.reward)
        columns = {"reward": outcome.reward, "done": done}
        columns |= {"terminated": outcome.terminated, "truncated": outcome.truncated}
        if self._is_timed:
            columns[ELAPSED_KEY] = self._elapsed()
        if outcome.lost is not None:
            columns[LOST_KEY] = outcome.lost
        values = {name: column.unsqueeze(1) for name, column in columns.items()}
        return self._on_the_device(values | self.read(outcome.seen, ~done))

    def _elapsed(self) -> Tensor:
        gaps = [np.asarray(x.get(ELAPSED_KEY, 1)).item() for x in self.simulators.infos()]
        elapsed = torch.tensor(gaps or [1] * self.num_envs, dtype=torch.float32, device="cpu")
        is_fine, demand = elapsed.isfinite() & (elapsed >= 0), "finite and not negative"
        self._checks.require(is_fine, "info['elapsed']", elapsed, demand, NonFiniteError)
        return elapsed

    def read(self, seen: Seen, must_act: Tensor | None = None) -> dict[str, Tensor]:
        """Convert and check what copies show. All need a legal action, or all that ``must_act``."""
        entries = {}
        for path, given in self.observations.cut(seen.entries).items():
            entry = self.observations.entries[path]
            entries[path] = value = entry.convert(given)
            if value.is_floating_point():
                self._checks.require_finite(label_of(path), value)
            if entry.limits is not None:
                demand = (
                    "a whole number within its space"
                    if given.is_floating_point()
                    else "within its space"
                )
                self._checks.require(entry.allows(given), label_of(path), given, demand)
        values = {"observation": self.observations.pack(entries)}
        if (mask := seen.mask) is not None:
            can_act = self.actions.can_act(mask)
            is_fine = can_act if must_act is None else can_act | ~must_act.to(mask.device)
            self._checks.require(is_fine, "the action mask", mask, "true for some action")
            # After an episode's last step there may be no action, and none is taken.
            values[ACTION_MASK_KEY] = self.actions.mask_for_policy(mask | ~can_act.unsqueeze(1))
        return values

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

    def said(self, keys: Sequence[str]) -> Notes:
        return self.simulators.said(keys)

    def place(self) -> Tensor:
        return self.simulators.place()

    def around(self, simulators: Simulators) -> "UserEnv":
        """Return an env that reads other copies of the same env as this one does."""
        return UserEnv(simulators, device=self.device, **self._options)

    def snapshot(self) -> dict[str, Any] | None:
        state = self.simulators.snapshot()
        return None if state is None else state | {"place": torch.tensor(self._checks.place)}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        if is_restored := self.simulators.restore(snapshot):
            self._checks.place[:] = snapshot["place"].numpy()
        return is_restored

    def draw(self) -> np.ndarray | None:
        return self.simulators.draw()

    def drawing(self) -> AbstractContextManager:
        return self.simulators.drawing()

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.simulators.close()
        super().close(raise_if_closed=raise_if_closed)
