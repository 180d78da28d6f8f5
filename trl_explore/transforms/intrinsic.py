"""The base class of every exploration bonus."""

from typing import Any, Literal, NamedTuple, Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_explore.functional.masks import blank, blank_input, delay, select
from trl_explore.transforms.batches import Rows, as_rows, begins_with_episodes, sequence_shape
from trl_explore.transforms.carried import CarriesState
from trl_explore.transforms.keys import (
    next_key,
    optional_flag,
    require,
    sibling_key,
    specs_of,
)
from trl_explore.transforms.networks import redraw
from trl_explore.transforms.normalizers import RewardNormalizer, State
from trl_explore.transforms.on_env import ScoresSteps


class BonusStep(NamedTuple):
    """What a bonus computes: ``[B, ...]`` entries from a step, ``[B, T, ...]`` from a scan."""

    reward: Tensor
    """The raw bonus, one number a transition."""
    losses: dict[str, Tensor]
    """Unreduced terms shaped like ``reward``. Those named ``loss_*`` train the bonus."""
    state: State
    """The state after the transition."""


class IntrinsicReward(ScoresSteps, CarriesState):
    """An exploration bonus: a pure recurrence whose state travels in the TensorDict.

    On an env it scores each step. Called on a batch, or appended to a replay buffer, it scores that
    batch with the current weights. Either way it scores the true next observation, restarts with
    each episode, and leaves the task's reward alone.

    A subclass writes :meth:`encode`, :meth:`step`, and :meth:`initial_state` if it has a state.

    It reads the observation, the action, the next observation, ``("next", "done")`` and its own
    state; in a batch also ``"is_init"`` and ``("collector", "mask")``, if present. Under ``"next"``
    it writes ``out_key``, which is ``scale * clip(normalizer(raw))``, and ``<out_key>_raw``. On an
    env it also writes each entry of its state as ``<out_key>_<name>``.

    Args:
        normalizer: brings the raw bonus to a steady scale. None leaves it as it is.
        scale: multiplies the bonus last. It becomes a buffer: change it in place.
        clip: the bound on the normalised bonus's size.
        update_stats: whether scoring moves the normaliser's statistics. It is a plain attribute,
            which ``train()`` and ``eval()`` leave alone. Scoring changes nothing else.
        start_state: where each row of a batch begins: from the state ``"stored"`` with its first
            step, or from the ``"initial"`` one.
        observation_key: what is scored.
        action_key: the action taken.
        done_key: the flag that ends an episode.
        out_key: the bonus's name. Give each of several bonuses its own.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> class Change(IntrinsicReward):
        ...     def encode(self, observation, action, next_observation):
        ...         return {"change": (next_observation != observation).float().mean(-1)}
        ...     def step(self, inputs, state):
        ...         return BonusStep(inputs["change"], {}, state)
        >>> env = Labyrinth(num_envs=2).append_transform(Change())
        >>> env.rollout(3)["next", "intrinsic_reward"].shape
        torch.Size([2, 3, 1])
    """

    scale: Tensor

    def __init__(
        self,
        *,
        normalizer: RewardNormalizer | None = None,
        scale: float = 1.0,
        clip: float | None = None,
        update_stats: bool = True,
        start_state: Literal["stored", "initial"] = "stored",
        observation_key: NestedKey = "observation",
        action_key: NestedKey = "action",
        done_key: NestedKey = "done",
        out_key: NestedKey = "intrinsic_reward",
    ) -> None:
        if start_state not in ("stored", "initial"):
            raise ValueError(f"start_state must be 'stored' or 'initial', got {start_state!r}.")
        if clip is not None and clip <= 0:
            raise ValueError(f"clip must be positive or None, got {clip}.")
        self.out_key, self.raw_key = out_key, sibling_key(out_key, "raw")
        super().__init__(in_keys=[observation_key], out_keys=[out_key, self.raw_key])
        self.normalizer = normalizer or RewardNormalizer()
        # A setting and not a weight: loading another run's weights must leave it alone.
        self.register_buffer("scale", torch.tensor(float(scale)), persistent=False)
        self.clip, self.update_stats, self.start_state = clip, update_stats, start_state
        self.observation_key, self.action_key, self.done_key = observation_key, action_key, done_key
        self.expected_shapes = {}

    # What a subclass writes.

    def encode(self, *values: Any, **_: Any) -> State:
        """Do the work that is parallel in time, for any leading dimensions.

        It gets the observation, the action and the next observation, or else :attr:`read_keys`.
        """
        raise NotImplementedError

    def initial_state(self) -> State:
        """Return one env's state at an episode's start, on ``self.scale``'s device."""
        return {}

    def step(self, inputs: State, state: State) -> BonusStep:
        """Score one transition per row, from what :meth:`encode` gave. Change no argument."""
        raise NotImplementedError

    def scan(self, inputs: State, state: State, starts: Tensor) -> BonusStep:
        """Score ``[B, T]`` transitions, restarting at ``starts``. Override this to fuse it."""
        initial = self.initial_state()
        if not initial:
            flat = self.step({name: value.flatten(0, 1) for name, value in inputs.items()}, {})
            losses = {name: loss.reshape(starts.shape) for name, loss in flat.losses.items()}
            return BonusStep(flat.reward.reshape(starts.shape), losses, {})
        steps = []
        for t in range(starts.shape[1]):
            state = {
                name: select(starts[:, t], first.expand_as(state[name]), state[name])
                for name, first in initial.items()
            }
            steps.append(self.step({name: value[:, t] for name, value in inputs.items()}, state))
            state = steps[-1].state
        return BonusStep(
            torch.stack([step.reward for step in steps], dim=1),
            _stack_in_time([step.losses for step in steps]),
            _stack_in_time([step.state for step in steps]),
        )

    @property
    def read_keys(self) -> list[NestedKey]:
        """Where the arguments of :meth:`encode` are. Override it to read others."""
        return [self.observation_key, self.action_key, next_key(self.observation_key)]

    @property
    def reward_inputs(self) -> dict[str, NestedKey]:
        """What only the reward needs. Each joins :meth:`step`'s inputs, unless just training."""
        return {}

    def training_inputs(self, values: list[Tensor], valid: Tensor) -> State:
        """Return what only the losses need. It joins :meth:`step`'s inputs when they are wanted.

        ``values`` is what :meth:`encode` got, and ``valid`` is ``[B, T]``, false in padding.
        """
        return {}

    def observe(self, values: list[Tensor], valid: Tensor | None) -> None:
        """Move any statistics of what :meth:`encode` is about to get. ``update_stats`` rules it."""

    # What a user calls.

    @property
    def state_keys(self) -> list[NestedKey]:
        """The keys that replay must keep at each window's start."""
        return [sibling_key(self.out_key, name) for name in self._whole_initial_state()]

    @property
    def step_keys(self) -> list[NestedKey]:
        """The keys that replay must keep with each step, besides observations and actions."""
        return list(self.reward_inputs.values())

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Score a batch in place, without gradients."""
        rows = as_rows(tensordict, self.sequence_shape(tensordict), self.done_key, self)
        with torch.no_grad():
            first = self._first_state(rows, self._whole_initial_state())
            self._score_rows(tensordict, rows, first, 0, write=True, terms=False)
        return tensordict

    def score(
        self, batch: TensorDictBase, *, burn_in: int = 0, write: bool = True
    ) -> dict[str, Tensor]:
        """Score a batch and return its unreduced terms, ``[B, T - burn_in]``, zero in padding.

        Time is the batch's last dimension. A batch with one dimension is a sequence only if it is
        one env's rollout; otherwise each of its steps is scored from its own stored state.

        Args:
            batch: the transitions.
            burn_in: the leading steps that are scored without gradient, and yield no terms.
            write: whether to write the bonus into the batch, and let the statistics move.
        """
        rows = as_rows(batch, self.sequence_shape(batch), self.done_key, self)
        if not 0 <= burn_in < rows.done.shape[1]:
            raise ValueError(
                f"burn_in is {burn_in}, but the sequences have {rows.done.shape[1]} steps."
            )
        first = self._first_state(
            rows, self._whole_initial_state() if write else self.initial_state()
        )
        terms = self._score_rows(batch, rows, first, burn_in, write=write, terms=True).losses
        learned = None if rows.valid is None else rows.valid[:, burn_in:]
        return {name: blank(term, learned) for name, term in terms.items()}

    @torch.no_grad()
    def follow(self, rollout: TensorDictBase) -> TensorDictBase:
        """Score the next ``[num_envs, T]`` steps of the same envs, as if the bonus were on them.

        The state is carried from the previous call, and the first call's rows must begin episodes.
        All steps are scored at once, which costs far less than one at a time on the env.
        """
        if self.is_on_an_env:
            raise RuntimeError("This bonus is on an env already. Follow with `bonus.clone()`.")
        shape = torch.Size([rollout.batch_size[:-1].numel(), rollout.batch_size[-1]])
        rows, initial = as_rows(rollout, shape, self.done_key, self), self._whole_initial_state()
        restarted = self._restarted(rows)
        self._follow(rollout, rows, restarted)
        first = {
            name: select(
                restarted, value.expand(len(restarted), *value.shape), self.carried.get(name, value)
            )
            for name, value in initial.items()
        }
        after = self._score_rows(rollout, rows, first, 0, write=True, terms=False).state
        for name, value in after.items():
            before = select(rows.starts, initial[name].expand_as(value), delay(value, first[name]))
            rollout.set(
                sibling_key(self.out_key, name), before.reshape(*rollout.shape, *value.shape[2:])
            )
        self.carry({"ended": rows.done[:, -1], **{name: x[:, -1] for name, x in after.items()}})
        return rollout

    def reset_networks(self) -> None:
        """Draw every weight anew and clear the statistics, in place. Episodes go on as they were.

        Clear the optimiser's moments too.
        """
        redraw(self)

    def sequence_shape(self, batch: TensorDictBase) -> torch.Size:
        """Return the ``[B, T]`` that a batch is scored as."""
        return sequence_shape(batch, self.observation_key, self.done_key, self)

    def score_step(self, *tensors: Tensor) -> dict[NestedKey, Tensor]:
        """Return what one env step writes, from the tensors that it reads, in one graph.

        To speed an env up, assign a compiled version of this method over it.
        """
        values, rest = list(tensors[: len(self.read_keys)]), tensors[len(self.read_keys) :]
        named = dict(zip([*self.reward_inputs, *self._whole_initial_state()], rest, strict=True))
        if self.update_stats:
            self.observe(values, None)
        inputs = self.encode(*values) | {name: named[name] for name in self.reward_inputs}
        state = {name: named[name] for name in self.initial_state()}
        return self._step_outputs(self.step(inputs, state), named)

    # How it is done.

    def _step_outputs(self, result: BonusStep, named: State) -> dict[NestedKey, Tensor]:
        raw = result.reward.float().unsqueeze(1)
        # `_reset` has already restarted the rows that needed it.
        starts = torch.zeros_like(raw, dtype=torch.bool)
        reward, carried = self._normalize(raw, named, starts, None)
        carried = {name: value.squeeze(1) for name, value in carried.items()}
        return self._outputs(reward, raw, result.state | carried)

    def _read(self, rows: Rows, key: NestedKey) -> Tensor:
        return blank_input(require(rows.steps, key, self), rows.valid)

    def _score_rows(
        self,
        batch: TensorDictBase,
        rows: Rows,
        first: State,
        burn_in: int,
        *,
        write: bool,
        terms: bool,
    ) -> BonusStep:
        """``terms`` says whether the caller wants the losses, which a subclass may then skip."""
        values = [self._read(rows, key) for key in self.read_keys]
        extras = {name: self._read(rows, key) for name, key in self.reward_inputs.items() if write}
        if write and self.update_stats:
            self.observe(values, rows.valid)

        def scan(part: slice, state: State, *, trains: bool) -> BonusStep:
            parts = [value[:, part] for value in values]
            inputs = self.encode(*parts) | {name: value[:, part] for name, value in extras.items()}
            if trains:
                valid = torch.ones_like(rows.done) if rows.valid is None else rows.valid
                inputs |= self.training_inputs(parts, valid[:, part])
            return self.scan(inputs, state, rows.starts[:, part])

        state, rewards = {name: first[name] for name in self.initial_state()}, []
        if burn_in:
            with torch.no_grad():
                warm = scan(slice(burn_in), state, trains=False)
                state = {name: value[:, -1] for name, value in warm.state.items()}
            rewards.append(warm.reward)
        result = scan(slice(burn_in, None), state, trains=terms)
        if not write:
            return result
        raw = torch.cat([*rewards, result.reward.detach()], dim=1)
        return BonusStep(raw, result.losses, result.state | self._write(batch, rows, raw, first))

    def _write(self, batch: TensorDictBase, rows: Rows, raw: Tensor, first: State) -> State:
        raw = blank(raw.float(), rows.valid)
        reward, carried = self._normalize(raw, first, rows.starts, rows.valid)
        batch.set(next_key(self.out_key), blank(reward, rows.valid).reshape(*batch.batch_size, 1))
        batch.set(next_key(self.raw_key), raw.reshape(*batch.batch_size, 1))
        return carried

    def _first_state(self, rows: Rows, initial: State) -> State:
        state = {}
        for name, value in initial.items():
            key = sibling_key(self.out_key, name)
            state[name] = value.expand(len(rows.done), *value.shape)
            stored = None if self.start_state == "initial" else rows.steps.get(key, None)
            if stored is None:
                self._check_may_start_afresh(rows, key)
            elif rows.valid is None:
                state[name] = stored[:, 0].detach()
            else:
                state[name] = select(rows.valid[:, 0], stored[:, 0].detach(), state[name])
        return state

    def _check_may_start_afresh(self, rows: Rows, missing: NestedKey) -> None:
        if self.start_state != "initial" and not begins_with_episodes(rows.steps):
            raise KeyError(
                f"{type(self).__name__} needs its state {missing!r} to score a batch that may "
                "begin in mid-episode. Collect with the bonus on the env, or pass each rollout to "
                "`follow`, and keep its `state_keys` and `step_keys`. Or pass "
                "start_state='initial' to begin each row afresh."
            )

    def _restarted(self, rows: Rows) -> Tensor:
        """Return which rows of a followed rollout begin an episode."""
        is_init, ended = optional_flag(rows.steps, "is_init"), self.carried.get("ended")
        if rows.valid is not None:
            raise ValueError("`follow` takes unbroken rollouts. Collect with split_trajs=False.")
        if ended is not None and len(ended) == len(rows.done):
            return ended if is_init is None else ended | is_init[:, 0]
        if not (ended is None if is_init is None else is_init[:, 0].all()):
            raise ValueError(
                "These rows do not continue what `follow` saw last, and do not all begin episodes. "
                "Pass it every rollout of the same envs, in order, from their reset on."
            )
        return torch.ones_like(rows.done[:, 0])

    def _follow(self, rollout: TensorDictBase, rows: Rows, restarted: Tensor) -> None:
        """Advance any state that does not travel in the TensorDict."""

    def _whole_initial_state(self) -> State:
        return {**self.initial_state(), **self.normalizer.initial_state()}

    def _normalize(
        self, raw: Tensor, state: State, starts: Tensor, valid: Tensor | None
    ) -> tuple[Tensor, State]:
        reward, carried = self.normalizer(raw, state, starts, valid, update=self.update_stats)
        if self.clip is not None:
            reward = reward.clamp(-self.clip, self.clip)
        return self.scale * reward, carried

    def _step_keys(self) -> list[NestedKey]:
        return [*self.read_keys, *self.reward_inputs.values(), *self.state_keys]

    def _outputs(self, reward: Tensor, raw: Tensor, state: State) -> dict[NestedKey, Tensor]:
        named = {sibling_key(self.out_key, name): value for name, value in state.items()}
        return {self.out_key: reward, self.raw_key: raw, **named}

    def _outputs_at_reset(self) -> dict[NestedKey, Tensor]:
        zero = self.scale.new_zeros(1)
        return self._outputs(zero, zero, self._whole_initial_state())

    def _sized_for(self, env: EnvBase) -> Self:
        """End ``from_env``: note the shapes that the networks take, and join the env's device."""
        keys = (self.observation_key, self.action_key)
        shapes = [spec.shape for spec in specs_of(env, *keys)]
        self.expected_shapes = dict(zip(keys, shapes, strict=True))
        self._check_env(env)
        return self.to(env.device)


def _stack_in_time(steps: list[State]) -> State:
    return {name: torch.stack([step[name] for step in steps], dim=1) for name in steps[0]}
