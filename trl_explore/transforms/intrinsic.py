"""The base class of every exploration bonus."""

from typing import Literal, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded

from trl_explore.functional.masks import blank, blank_input, episode_starts, select
from trl_explore.transforms.keys import MASK_KEY, next_key, optional_flag, require, sibling_key
from trl_explore.transforms.normalizers import RewardNormalizer, State
from trl_explore.transforms.placement import ReadsTransitions


class BonusStep(NamedTuple):
    """What a bonus computes: ``[B, ...]`` entries from a step, ``[B, T, ...]`` from a scan."""

    reward: Tensor
    """The raw bonus, one number a transition."""
    losses: dict[str, Tensor]
    """Unreduced terms shaped like ``reward``. Those named ``loss_*`` train the bonus."""
    state: State
    """The state after the transition."""


class IntrinsicReward(ReadsTransitions):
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

    # What a subclass writes.

    def encode(self, observation: Tensor, action: Tensor, next_observation: Tensor) -> State:
        """Do the work that is parallel in time, for any leading dimensions."""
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
            losses = {name: loss.view(starts.shape) for name, loss in flat.losses.items()}
            return BonusStep(flat.reward.view(starts.shape), losses, {})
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

    # Scoring batches.

    @property
    def state_keys(self) -> list[NestedKey]:
        """The keys that replay must keep at each window's start."""
        return [sibling_key(self.out_key, name) for name in self._whole_initial_state()]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Score a batch in place, without gradients."""
        with torch.no_grad():
            self.score(tensordict)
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
        shape = self.sequence_shape(batch)
        rows = batch if batch.batch_size == shape else batch.reshape(shape)
        if not 0 <= burn_in < shape[1]:
            raise ValueError(f"burn_in is {burn_in}, but the sequences have {shape[1]} steps.")
        valid = optional_flag(rows, MASK_KEY)
        done = require(rows, next_key(self.done_key), self).reshape(shape)
        starts = episode_starts(done, optional_flag(rows, "is_init"), valid)
        keys = (self.observation_key, self.action_key, next_key(self.observation_key))
        values = [blank_input(require(rows, key, self), valid) for key in keys]
        first = self._first_state(rows, valid)

        state, rewards = {name: first[name] for name in self.initial_state()}, []
        if burn_in:
            with torch.no_grad():
                inputs = self.encode(*(value[:, :burn_in] for value in values))
                warm = self.scan(inputs, state, starts[:, :burn_in])
                state = {name: value[:, -1] for name, value in warm.state.items()}
            rewards.append(warm.reward)
        inputs = self.encode(*(value[:, burn_in:] for value in values))
        result = self.scan(inputs, state, starts[:, burn_in:])

        if write:
            raw = blank(torch.cat([*rewards, result.reward.detach()], dim=1).float(), valid)
            reward, _ = self._normalize(raw, first, starts, valid)
            batch.set(next_key(self.out_key), blank(reward, valid).reshape(*batch.batch_size, 1))
            batch.set(next_key(self.raw_key), raw.reshape(*batch.batch_size, 1))
        learned = None if valid is None else valid[:, burn_in:]
        return {name: blank(loss, learned) for name, loss in result.losses.items()}

    def sequence_shape(self, batch: TensorDictBase) -> torch.Size:
        """Return the ``[B, T]`` that a batch is scored as."""
        if batch.ndim >= 2:
            return torch.Size([batch.batch_size[:-1].numel(), batch.batch_size[-1]])
        # Slices from a buffer, and shuffled minibatches, keep a rollout's "time" name.
        is_rollout = batch.names == ["time"] and not _is_from_a_buffer(batch)
        if is_rollout and not torch.compiler.is_compiling():
            goes_on = ~require(batch, next_key(self.done_key), self).flatten()[:-1]
            after = require(batch, next_key(self.observation_key), self)[:-1]
            is_rollout = after[goes_on].equal(
                require(batch, self.observation_key, self)[1:][goes_on]
            )
        count = batch.batch_size.numel()
        return torch.Size([1, count] if is_rollout else [count, 1])

    def _first_state(self, rows: TensorDictBase, valid: Tensor | None) -> State:
        state = {}
        for name, initial in self._whole_initial_state().items():
            key = sibling_key(self.out_key, name)
            state[name] = initial.expand(len(rows), *initial.shape)
            if self.start_state == "initial":
                continue
            stored = rows.get(key, None)
            if stored is not None:
                stored = stored[:, 0].detach()
                state[name] = stored if valid is None else select(valid[:, 0], stored, state[name])
            elif not _begins_with_episodes(rows):
                raise KeyError(
                    f"{type(self).__name__} needs its state {key!r} to score a batch that may "
                    "begin in mid-episode. Collect with the bonus on the env and keep its "
                    "`state_keys`, or pass start_state='initial' to begin each row afresh."
                )
        return state

    def _whole_initial_state(self) -> State:
        return {**self.initial_state(), **self.normalizer.initial_state()}

    def _normalize(
        self, raw: Tensor, state: State, starts: Tensor, valid: Tensor | None
    ) -> tuple[Tensor, State]:
        reward, carried = self.normalizer(raw, state, starts, valid, update=self.update_stats)
        if self.clip is not None:
            reward = reward.clamp(-self.clip, self.clip)
        return self.scale * reward, carried

    # TorchRL's hooks, for life on an env.

    @torch.no_grad()
    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        envs = tensordict.batch_size

        def as_rows(value: Tensor) -> Tensor:
            return value if len(envs) == 1 else value.reshape(-1, *value.shape[len(envs) :])

        values = [
            require(tensordict, self.observation_key, self),
            self._policy_action(tensordict),
            require(next_tensordict, self.observation_key, self),
        ]
        state = [as_rows(require(tensordict, key, self)) for key in self.state_keys]
        for key, value in self.score_step(*map(as_rows, values), *state).items():
            shaped = value if len(envs) == 1 else value.reshape(*envs, *value.shape[1:])
            next_tensordict.set(key, shaped)
        return next_tensordict

    def score_step(
        self, observation: Tensor, action: Tensor, next_observation: Tensor, *state: Tensor
    ) -> dict[NestedKey, Tensor]:
        """Return what one env step writes, from the tensors that it reads, in one graph.

        ``state`` is in the order of :attr:`state_keys`. To speed an env up, assign a compiled
        version of this method over it.
        """
        named = dict(zip(self._whole_initial_state(), state, strict=True))
        inputs = self.encode(observation, action, next_observation)
        result = self.step(inputs, {name: named[name] for name in self.initial_state()})
        raw = result.reward.float().unsqueeze(1)
        # `_reset` has already restarted the rows that needed it.
        starts = torch.zeros_like(raw, dtype=torch.bool)
        reward, carried = self._normalize(raw, named, starts, None)
        carried = {name: value.squeeze(1) for name, value in carried.items()}
        return self._outputs(reward, raw, result.state | carried)

    def _outputs(self, reward: Tensor, raw: Tensor, state: State) -> dict[NestedKey, Tensor]:
        named = {sibling_key(self.out_key, name): value for name, value in state.items()}
        return {self.out_key: reward, self.raw_key: raw, **named}

    def _outputs_at_reset(self) -> dict[NestedKey, Tensor]:
        zero = self.scale.new_zeros(1)
        return self._outputs(zero, zero, self._whole_initial_state())

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        if tensordict.get("_reset", None) is None:
            self._check_nothing_later_rewrites(self.observation_key, self.action_key)
        # In a partial reset, the env keeps these values only in the rows that restart.
        for key, value in self._outputs_at_reset().items():
            reset.set(key, value.detach().expand(*reset.batch_size, *value.shape).clone())
        return reset

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        output_spec = output_spec.clone()
        # As a reward spec, a second key would make `env.reward_key` raise.
        spec = output_spec["full_observation_spec"]
        require(spec, self.observation_key, self)
        for key, value in self._outputs_at_reset().items():
            if any(key in part.keys(True) for part in output_spec.values()):
                raise ValueError(f"The env already has {key!r}. Give the bonus another out_key.")
            spec[key] = Unbounded((*spec.shape, *value.shape), spec.device, value.dtype)
        return output_spec


def _is_from_a_buffer(batch: TensorDictBase) -> bool:
    return batch.get("index", None) is not None


def _begins_with_episodes(rows: TensorDictBase) -> bool:
    """In a buffer's sample, ``is_init`` may only mean that a slice begins."""
    is_init = optional_flag(rows, "is_init")
    if is_init is None or _is_from_a_buffer(rows) or torch.compiler.is_compiling():
        return False
    return bool(is_init[:, 0].all())


def _stack_in_time(steps: list[State]) -> State:
    return {name: torch.stack([step[name] for step in steps], dim=1) for name in steps[0]}
