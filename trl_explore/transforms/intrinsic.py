"""The base class of every exploration bonus."""

from typing import Any, Literal, Self

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.envs import EnvBase

from trl_explore.functional.masks import select
from trl_explore.modules.loop_operator import LoopOwner, scan_as_one_node
from trl_explore.transforms.keys import (
    next_key,
    sibling_key,
    specs_of,
)
from trl_explore.transforms.networks import redraw
from trl_explore.transforms.normalizers import RewardNormalizer, State
from trl_explore.transforms.on_batches import BonusStep, ScoresBatches
from trl_explore.transforms.on_env import ScoresSteps

Names = tuple[str, ...]

_MOST_STEPS_UNROLLED = 3  # Up to here, unrolling compiles sooner than a loop does.


class IntrinsicReward(ScoresSteps, ScoresBatches, LoopOwner):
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

        def step_at(t: int, state: State) -> BonusStep:
            return self._restart_and_step({x: inputs[x][:, t] for x in inputs}, state, starts[:, t])

        steps = [step_at(0, state)]
        if torch.compiler.is_dynamo_compiling() and starts.shape[1] > _MOST_STEPS_UNROLLED:
            return self._scan_on(steps[0], inputs, starts)
        for t in range(1, starts.shape[1]):
            steps.append(step_at(t, steps[-1].state))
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

    def reset_networks(self) -> None:
        """Draw every weight anew and clear the statistics, in place. Episodes go on as they were.

        Clear the optimiser's moments too.
        """
        redraw(self)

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

    def _restart_and_step(self, inputs: State, state: State, starts: Tensor) -> BonusStep:
        restarted = {
            name: select(starts, first.expand_as(state[name]), state[name])
            for name, first in self.initial_state().items()
        }
        return self.step(inputs, restarted)

    def _scan_on(self, first: BonusStep, inputs: State, starts: Tensor) -> BonusStep:
        """Take all steps after the first as one node of a ``torch.compile`` graph."""
        names, firsts = (tuple(inputs), tuple(first.losses), tuple(first.state)), _flat(first)
        later = [x[:, 1:] for x in (starts, *inputs.values())]
        rest = scan_as_one_node(self, "_flat_step", firsts, later, names)
        joined = [torch.cat([x.unsqueeze(1), y], dim=1) for x, y in zip(firsts, rest, strict=True)]
        return _named(joined, *names[1:])

    def _flat_step(
        self, inputs: Names, losses: Names, state: Names, before: list[Tensor], now: list[Tensor]
    ) -> list[Tensor]:
        named = dict(zip(inputs, now[1:], strict=True))
        return _flat(self._restart_and_step(named, _named(before, losses, state).state, now[0]))

    def _step_outputs(self, result: BonusStep, named: State) -> dict[NestedKey, Tensor]:
        raw = result.reward.float().unsqueeze(1)
        # `_reset` has already restarted the rows that needed it.
        starts = torch.zeros_like(raw, dtype=torch.bool)
        reward, carried = self._normalize(raw, named, starts, None)
        carried = {name: value.squeeze(1) for name, value in carried.items()}
        return self._outputs(reward, raw, result.state | carried)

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


def _flat(step: BonusStep) -> list[Tensor]:
    return [step.reward, *step.losses.values(), *step.state.values()]


def _named(flat: list[Tensor], losses: Names, state: Names) -> BonusStep:
    split = 1 + len(losses)
    return BonusStep(
        flat[0],
        dict(zip(losses, flat[1:split], strict=True)),
        dict(zip(state, flat[split:], strict=True)),
    )
