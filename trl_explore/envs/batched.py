"""The base of all our envs: copies of a task that step together, and restart one by one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase, Transform, TransformedEnv

from trl_explore.envs.notes import Grid, Notebook, Notes
from trl_explore.envs.supply import Supply
from trl_explore.functional.masks import select
from trl_explore.functional.nested import leaves


class BatchedEnv(EnvBase):
    """``num_envs`` copies of a task that step together and restart one by one.

    A subclass writes ``_step`` and :meth:`_restart`, and ``_set_seed`` if it has random numbers
    other than its ``supplies``.

    Attributes:
        max_steps: the time limit, if there is one and nothing else truncates an episode.
        time_limit: the most steps in an episode, if the env may also truncate it earlier.
        frames_per_step: the simulator frames in one step.
        draws_apart: whether its renderer is not to be trusted, so that an episode is rendered apart
            from those that are scored, inside :meth:`drawing`.
        grid: the cells that :meth:`place` falls in, if its agent has a position.
        steps_in_a_graph: whether ``_step`` and :meth:`_restart` have fixed shapes, change the
            state in place, and take any random numbers from ``supplies``.
        supplies: each gives an env at most one item in a step and the reset that follows it.
        notebook: if set, it is told of each step that is taken through a transform.
        stepper: if set, it is given ``_step`` and its argument for each such step, to call them.
        info_keys: those of :meth:`said` that are always logged, since its benchmark needs them.
    """

    max_steps: int | None = None
    time_limit: int | None = None
    frames_per_step = 1
    draws_apart = steps_in_a_graph = False
    grid: Grid | None = None
    notebook: Notebook | None = None
    stepper: Callable[..., TensorDictBase] | None = None
    info_keys: Sequence[str] = ()

    def __init__(
        self,
        num_envs: int,
        observation_spec: TensorSpec,
        action_spec: TensorSpec,
        device: torch.device | str,
    ) -> None:
        if num_envs < 1:
            raise ValueError(f"num_envs must be at least 1, got {num_envs}.")
        super().__init__(device=device, batch_size=[num_envs])
        self.num_envs = num_envs
        self.supplies: dict[str, Supply] = {}
        self._done = HostCopy()
        flags = {name: Binary(1, dtype=torch.bool) for name in ("done", "terminated", "truncated")}
        self.full_observation_spec = self._batched(observation=observation_spec)
        self.full_action_spec = self._batched(action=action_spec)
        self.full_reward_spec = self._batched(reward=Unbounded(1))
        self.full_done_spec = self._batched(**flags)

    def _batched(self, **specs: TensorSpec) -> Composite:
        return Composite(specs).expand(self.num_envs).to(self.device)

    def _add_observations(self, **specs: TensorSpec) -> None:
        self.full_observation_spec = self.full_observation_spec.clone().update(
            self._batched(**specs)
        )

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        """Begin new episodes where ``rows`` is true, and return all envs' observations."""
        raise NotImplementedError

    def _add_supply(
        self, name: str, make: Callable[[torch.Generator], Sequence[Tensor]], chunk: int
    ) -> None:
        self.supplies[name] = Supply(make, chunk, self.device)

    def _set_seed(self, seed: int | None) -> None:
        seed = seed_or_random(seed)
        for place, supply in enumerate(self.supplies.values()):
            other = np.random.SeedSequence([seed % 2**64, place]).generate_state(1)[0]
            supply.seed(int(other) if place else seed)

    def _snapshot_supplies(self) -> dict[str, Any]:
        return {"supplies": {name: supply.snapshot() for name, supply in self.supplies.items()}}

    def _restore_supplies(self, snapshot: dict[str, Any]) -> None:
        for name, saved in snapshot["supplies"].items():
            self.supplies[name].restore(saved)

    @contextmanager
    def supplied_for(self, steps: int) -> Iterator[None]:
        """Make the random numbers of some steps and their resets now, since a graph cannot."""
        for supply in self.supplies.values():
            supply.reserve(steps * self.num_envs)
            supply.is_reserved = True
        try:
            yield
        finally:
            for supply in self.supplies.values():
                supply.is_reserved = False

    def said(self, keys: Sequence[str]) -> Notes:
        """Return ``[num_envs, D]`` numbers for those of ``keys`` that the last step's info had."""
        return {}

    def place(self) -> Tensor:
        """Return a copy of each agent's position on :attr:`grid`, as ``[num_envs, 2]``."""
        raise NotImplementedError

    def draw(self) -> np.ndarray | None:
        """Return a ``[H, W, 3]`` uint8 image of the first env, if it can be rendered."""
        return None

    def drawing(self) -> AbstractContextManager:
        """Return a context in which no failure of :meth:`draw` can end this process.

        Reset the env on entering it, and again on leaving it.
        """
        return nullcontext()

    def snapshot(self) -> dict[str, Any] | None:
        """Return all that :meth:`restore` needs, as tensors, or None if it cannot be saved."""
        return None

    def restore(self, snapshot: dict[str, Any]) -> bool:
        """Go back to a :meth:`snapshot`, and return whether that worked."""
        return False

    def step_with_notes(self, given: TensorDictBase) -> TensorDictBase:
        """Call ``_step``, through any ``stepper``, and tell any ``notebook`` of it."""
        after = self._step(given) if self.stepper is None else self.stepper(self._step, given)
        if self.notebook is not None:
            self.notebook.add()
        return after

    def _reset(self, tensordict: TensorDictBase | None = None, **_: object) -> TensorDictBase:
        rows = None if tensordict is None else tensordict.get("_reset", None)
        if rows is None:
            rows = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        return self._first_step(self._restart(rows.flatten()))

    def _first_step(self, observations: dict[str, Tensor]) -> TensorDictBase:
        never = torch.zeros(3, self.num_envs, 1, dtype=torch.bool, device=self.device)
        flags = dict(zip(("done", "terminated", "truncated"), never, strict=True))
        return TensorDict(observations | flags, self.batch_size, self.device)

    def _action_of_all(self, tensordict: TensorDictBase) -> Tensor:
        """Return the action, in an env that cannot pause some of its copies."""
        if (active := tensordict.get("_step", None)) is not None and not active.all():
            raise NotImplementedError("All copies step together: use break_when_any_done=False.")
        return tensordict.get("action").detach()

    def _transition(
        self,
        observation: Tensor,
        reward: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        **more: Tensor,
    ) -> TensorDictBase:
        """Pack what ``_step`` returns. The reward and the flags are ``[num_envs]``."""
        columns = {"reward": reward, "terminated": terminated, "truncated": truncated}
        columns["done"] = terminated | truncated
        values = {name: column.unsqueeze(1) for name, column in columns.items()}
        return self._on_the_device({"observation": observation, **values, **more})

    def _on_the_device(self, values: dict[str, Any]) -> TensorDictBase:
        """Pack entries, of which those on the host reach a GPU in one transfer."""
        if self.device.type != "cpu":
            own = leaves(TensorDict(values))
            values = dict(zip(own, in_one_transfer(list(own.values()), self.device), strict=True))
            if "done" in own and own["done"].is_cpu:
                self._done.keep(values["done"], own["done"])
        return TensorDict(values, self.batch_size, self.device)

    def on_the_host(self, flags: Tensor) -> Tensor:
        """Return ``flags.cpu()``. A host simulator's last ``"done"`` needs no transfer."""
        return flags if flags.is_cpu else self._done.of(flags)

    def append_transform(self, transform: Transform) -> EnvBase:
        return FastTransformedEnv(self).append_transform(transform)


class SpecsOnly(BatchedEnv):
    """An env that is never stepped, from whose specs networks and transforms take their sizes."""

    def _step(self, tensordict: Any) -> Any:
        raise RuntimeError("This env only describes another's spaces, so it cannot be stepped.")

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        return self._step(rows)


class FastTransformedEnv(TransformedEnv):
    """A ``TransformedEnv`` for one of our batched envs, with the same results at less cost.

    At every step and reset, TorchRL allows for missing, misshapen and nested rewards and done
    flags. Our envs always give one flat, complete set.
    """

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if tensordict.get("_step", None) is not None or tensordict.batch_size != self.batch_size:
            return super().step(tensordict)
        return self.step_through(self.base_env.step_with_notes, tensordict)

    def step_through(self, step_base: Callable, tensordict: TensorDictBase) -> TensorDictBase:
        """Do as :meth:`step` does, with this function for the base env's step."""
        after = step_base(given := self.transform.inv(tensordict))
        # A recurrent policy has already written its next state.
        if (preset := given.get("next", None)) is not None:
            after = preset.copy().update(after)
        return tensordict.set("next", self.transform._step(given, after))

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        done = tensordict.get("done")
        if len(self.reset_keys) > 1 or self.state_keys:
            return super().maybe_reset(tensordict)
        if not self.base_env.on_the_host(done).any():
            return tensordict
        return _merged(tensordict, self._reset(tensordict.empty().set("_reset", done)))

    def masked_reset(self, tensordict: TensorDictBase, restart: Callable) -> TensorDictBase:
        """Do as :meth:`maybe_reset` does, in fixed shapes, with this as the base's ``_restart``."""
        asked = tensordict.empty().set("_reset", done := tensordict.get("done"))
        first = self.base_env._first_step(restart(done.flatten()))
        return _merged(tensordict, self.transform._reset(asked, first))


def _merged(ended: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
    rows, merged = ended.get("done").flatten(), ended.copy()
    for key, value in fresh.items(True, True):
        old = ended.get(key, None)
        merged.set(key, value if old is None else select(rows, value, old))
    return merged


def seed_or_random(seed: int | None) -> int:
    """Return ``seed``, which by default comes from torch's generator."""
    return int(torch.randint(2**62, ())) if seed is None else seed


def spread_seeds(seed: int | None, count: int) -> np.ndarray:
    """Return unrelated 32-bit seeds. With ``seed + i``, seeds 0 and 1 would share most copies."""
    return np.random.SeedSequence(seed_or_random(seed)).generate_state(count)


def in_one_transfer(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Return ``tensors`` on ``device``. The host waits for each transfer, so they travel as one."""
    # The widest types go first, so that each tensor begins on a multiple of its item size.
    places = [i for i, x in enumerate(tensors) if x.is_cpu and x.numel()]
    places.sort(key=lambda i: -tensors[i].itemsize)
    moved = list(tensors)
    if len(places) > 1:
        parts = [tensors[i].contiguous().view(-1) for i in places]
        parts = [x.as_strided(x.shape, (1,)).view(torch.uint8) for x in parts]
        arrived = torch.cat(parts).to(device).split([len(x) for x in parts])
        for i, part in zip(places, arrived, strict=True):
            # A copy, since `torch.save` refuses views of one buffer as several types.
            moved[i] = part.view(tensors[i].dtype).view(tensors[i].shape).clone()
    return [x.to(device) for x in moved]


class HostCopy:
    """The host's copy of flags that were sent to a GPU, which spares reading them back."""

    def __init__(self) -> None:
        self._kept: tuple[Tensor, int, Tensor] | None = None

    def keep(self, sent: Tensor, own: Tensor) -> None:
        # An inference tensor does not count its changes.
        self._kept = None if sent.is_inference() else (sent, sent._version, own)

    def of(self, flags: Tensor) -> Tensor:
        """Return ``flags`` on the host. They are read unless they are the ones sent, unchanged."""
        if self._kept is not None:
            sent, version, own = self._kept
            is_the_same = (flags.data_ptr(), flags.numel()) == (sent.data_ptr(), sent.numel())
            if is_the_same and sent._version == version:
                return own.view(flags.shape)
        return flags.cpu()
