"""The base class of every exploration bonus: the adapter from its core to TorchRL."""

import inspect
from contextvars import ContextVar
from typing import Any, ClassVar, Literal, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase, Transform

from trl_explore.functional.masks import blank, blank_input, delay, select
from trl_explore.modules.standardizer import ObservationView
from trl_explore.transforms import batches, placement
from trl_explore.transforms.batches import RowReader, Rows
from trl_explore.transforms.bonuses.carried import CARRIED, Carried
from trl_explore.transforms.bonuses.core import BonusCore, BonusStep
from trl_explore.transforms.keys import (
    EPISODE_KEY,
    LOST_KEY,
    Keys,
    agents_under,
    before_step,
    is_in_group_of,
    key_parts,
    members,
    next_key,
    require,
    sibling_key,
    specs_of,
)
from trl_explore.transforms.networks import Sized, Sizes, size_networks
from trl_explore.transforms.normalizers import State
from trl_explore.transforms.rewards import Dependents

# Finding a transform's parent attaches clones of the earlier ones, which need no second look.
_checking = ContextVar("checking", default=False)


class IntrinsicReward(BonusCore, placement.ReadsTransitions):
    """An exploration bonus: a pure recurrence whose state travels in the TensorDict.

    On an env it scores each step. Called on a batch, or appended to a replay buffer, it scores that
    batch with the current weights. Either way it scores the true next observation, restarts with
    each episode, and leaves the task's reward alone.

    A subclass writes :class:`BonusCore`'s ``encode`` and ``step``, its ``initial_state`` if it has
    a state, and :meth:`from_env` if its networks depend on the env. ``check_bonus`` tests it.

    It reads the observation, the action, the next observation, ``("next", "done")`` and its own
    state; in a batch also ``"is_init"`` and ``("collector", "mask")``, if present. Under ``"next"``
    it writes ``out_key``, which is ``scale * clip(normalizer(raw))``, and ``<out_key>_raw``. On an
    env it also writes each entry of its state as ``<out_key>_<name>``.

    Args:
        start_state: where each row of a batch begins: from the state ``"stored"`` with its first
            step, or from the ``"initial"`` one.
        observation_key: what is scored. For a composite or a list of keys, ``encode`` gets
            TensorDicts.
        action_key: the action taken, likewise.
        done_key: the flag that ends an episode.
        out_key: the bonus's name. Give each of several bonuses its own. Under a group of agents,
            as ``("agents", "intrinsic_reward")`` is, each agent gets its own reward and memory.
        **options: those of :class:`BonusCore`, such as ``scale`` and ``normalizer``.

    Attributes:
        default_sizes: if set, :meth:`from_env` makes an encoder and calls :meth:`from_sizes`.
        view: if set, an :class:`ObservationView` that each observation passes before
            ``encode``. The networks must have been made for its ``spec``.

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

    default_sizes: ClassVar[Sizes | None] = None
    num_agents: int | None = None
    _lost_keys: tuple[NestedKey, ...] = ()  # The flag of a lost observation, if the env has one.

    def __init__(
        self,
        *,
        start_state: Literal["stored", "initial"] = "stored",
        observation_key: Keys = "observation",
        action_key: Keys = "action",
        done_key: NestedKey = "done",
        out_key: NestedKey = "intrinsic_reward",
        **options: Any,
    ) -> None:
        batches.check_start_state(start_state)
        super().__init__(**options)
        self.observation_key, self.action_key, self.done_key = observation_key, action_key, done_key
        self.out_key, self.raw_key = out_key, sibling_key(out_key, "raw")
        self.start_state, self.carried, self.dependents = start_state, Carried(), Dependents()
        self.view: ObservationView | None = None
        self._expected_shapes: dict[NestedKey, torch.Size] = {}
        self._summed_keys: list[NestedKey] = []

    # Building it for an env.

    @classmethod
    def from_env(cls, env: EnvBase, **options: Any) -> Self:
        """Build the bonus for an env. Override this to size your own networks from its specs.

        A bonus with ``default_sizes`` takes ``encoder``, ``embedding_size``, ``hidden_size`` and
        ``conv_layers`` among its ``options``. The constructor gets the others.
        """
        if cls.default_sizes is None:
            return cls(**options).sized_for(env)
        asked = {name: options.pop(name) for name in Sizes._fields if name in options}
        sized = size_networks(env, cls.default_sizes._replace(**asked), options)
        return cls.from_sizes(sized, **options).sized_for(env)

    @classmethod
    def from_sizes(cls, sized: Sized, **options: Any) -> Self:
        """Build the bonus's other networks around ``sized.encoder``."""
        raise NotImplementedError

    def sized_for(self, env: EnvBase) -> Self:
        """End ``from_env``: note the shapes that the networks take, and join the env's device."""
        keys = (self.observation_key, self.action_key)
        specs = specs_of(env, *keys, self.out_key)
        pairs = zip(keys, specs, strict=True)
        self._expected_shapes = {key: x.shape for key, x in pairs if not isinstance(key, list)}
        self._observation_dims = len(specs[0].shape)
        self._check_env(env)
        return self.to(env.device)

    def check_settings(self, env: EnvBase) -> None:
        """Raise ``ValueError`` for options that cannot learn on this env. Recipes call it."""

    def _check_env(self, env: EnvBase) -> None:
        keys = (self.observation_key, self.action_key)
        self.num_agents = agents_under(env.full_observation_spec, self.out_key)
        self._lost_keys = (next_key(LOST_KEY),) * (LOST_KEY in env.full_observation_spec.keys())  # noqa: SIM118
        specs = (self._observation_spec(env), specs_of(env, *keys, self.out_key)[1])
        for key, spec in zip(keys, specs, strict=True):
            expected = None if isinstance(key, list) else self._expected_shapes.get(key)
            if expected is not None and spec.shape != expected:
                raise ValueError(
                    f"{type(self).__name__} was made for {key!r} of shape {list(expected)}, but "
                    f"this env's is {list(spec.shape)}."
                )
        rewards = [key_parts(key) for key in env.reward_keys]
        for parts in map(key_parts, members(*self._env_step_keys())):
            if parts[0] == "next" and parts[1:] not in rewards:
                require(env.full_observation_spec, parts[1:] if parts[2:] else parts[1], self)

    def _observation_spec(self, env: EnvBase) -> TensorSpec:
        """The spec of what ``encode`` gets."""
        spec = specs_of(env, self.observation_key, self.action_key, self.out_key)[0]
        return spec if self.view is None else self.view.spec

    # What it reads and writes.

    @property
    def read_keys(self) -> list[NestedKey]:
        """Where the arguments of ``encode`` are. Override it to read others."""
        return [self.observation_key, self.action_key, next_key(self.observation_key)]

    @property
    def reward_inputs(self) -> dict[str, NestedKey]:
        """What only the reward needs. Each joins the inputs of ``step``, unless just training."""
        return {}

    @property
    def training_keys(self) -> list[NestedKey]:
        """What it writes under ``"next"`` for its own losses to read, besides its state."""
        return []

    @Transform.in_keys.getter
    def in_keys(self) -> list[NestedKey]:
        """The entries of a batch that scoring needs."""
        state = self.state_keys if self.start_state == "stored" else []
        keys = members(
            *self.read_keys, next_key(self.done_key), *self.reward_inputs.values(), *state
        )
        return list(dict.fromkeys([*keys, *super().in_keys]))

    @Transform.out_keys.getter
    def out_keys(self) -> list[NestedKey]:
        """What it writes, under ``"next"`` as for any transform. Only an env gets the state."""
        own = [*self._reward_keys(), *self.training_keys, *self.state_keys]
        return list(dict.fromkeys([*own, *super().out_keys]))

    @property
    def state_keys(self) -> list[NestedKey]:
        """The keys that replay must keep at each window's start."""
        return [sibling_key(self.out_key, name) for name in self._whole_initial_state()]

    @property
    def step_keys(self) -> list[NestedKey]:
        """The keys that replay must keep with each step, besides observations and actions."""
        usual = (self.observation_key, self.action_key, next_key(self.observation_key))
        others = [key for key in self.read_keys if key not in usual]
        others += self._lost_keys
        return [*others, *self.reward_inputs.values(), *map(next_key, self.training_keys)]

    def as_seen(self, key: NestedKey, value: Any) -> Any:
        """Return an entry as ``encode`` gets it."""
        is_observation = key in (self.observation_key, next_key(self.observation_key))
        return self.view(value) if self.view is not None and is_observation else value

    def _reward_keys(self) -> list[NestedKey]:
        return [self.out_key, self.raw_key]

    def _as_entries(self, state: State) -> dict[NestedKey, Tensor]:
        return {sibling_key(self.out_key, name): value for name, value in state.items()}

    # On batches.

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Score a batch in place, without gradients."""
        with torch.no_grad():
            self._score_batch(tensordict, 0, write=True, terms=False, any_shape=True)
        return tensordict

    def score(
        self,
        batch: TensorDictBase,
        *,
        burn_in: int = 0,
        write: bool = True,
        any_shape: bool = False,
    ) -> dict[str, Tensor]:
        """Score a batch and return its unreduced terms, ``[B, T - burn_in]``, zero in padding.

        With several dimensions, time is the last. In a flat batch, a step goes on from the one
        before it if their stored states or a buffer's indices show that it did, as in a rollout or
        a slice. Any other step begins from its own stored state.

        Args:
            batch: the transitions.
            burn_in: the leading steps that are scored without gradient, and yield no terms.
            write: whether to write the bonus into the batch, and let the statistics move.
            any_shape: whether the terms of a shuffled minibatch may come as ``[1, N]``, in place of
                ``[N, 1]``. Compiled, they can come no other way, and are otherwise refused.
        """
        return self._score_batch(batch, burn_in, write=write, terms=True, any_shape=any_shape)

    def sequence_shape(self, batch: TensorDictBase) -> torch.Size:
        """Return the ``[B, T]`` that a batch is scored as."""
        return self._reader().shape(self.per_agent(batch))

    def per_agent(self, batch: TensorDictBase, *also: NestedKey) -> TensorDictBase:
        """Return what it reads of a group's batch, and ``also``, as if each agent were an env."""
        if self.num_agents is None:
            return batch
        both_sides = [self.observation_key, *self.state_keys]
        keys = [*self.read_keys, *both_sides, *map(next_key, [*both_sides, self.done_key])]
        keys += [*self.reward_inputs.values(), *also]
        return batches.agents_as_envs(batch, members(*keys), self.out_key, self.num_agents)

    def _reader(self) -> RowReader:
        initial = self._as_entries(self._whole_initial_state())
        return RowReader(self, self.observation_key, self.done_key, initial, self.start_state)

    def _read(self, rows: Rows, key: NestedKey) -> Tensor:
        return self.as_seen(key, blank_input(require(rows.steps, key, self), rows.valid))

    def _score_batch(
        self, batch: TensorDictBase, burn_in: int, *, write: bool, terms: bool, any_shape: bool
    ) -> dict[str, Tensor]:
        self._check_dtype()
        reader, names = (
            self._reader(),
            self._whole_initial_state() if write else self.initial_state(),
        )

        def work(steps: TensorDictBase, rows: Rows) -> dict[str, Tensor]:
            if not 0 <= burn_in < rows.done.shape[1]:
                raise ValueError(
                    f"burn_in is {burn_in}, but the sequences have {rows.done.shape[1]} steps."
                )
            first = {x: reader.first_state(rows, sibling_key(self.out_key, x)) for x in names}
            losses = self._score_rows(steps, rows, first, burn_in, write=write, terms=terms).losses
            learned = None if rows.valid is None else rows.valid[:, burn_in:]
            return {name: blank(term, learned) for name, term in losses.items() if terms}

        # An episodic factor that was not stored is found by going through the steps in order.
        lacks_inputs = write and any(
            batch.get(x, None) is None for x in self.reward_inputs.values()
        )
        steps, writes = self.per_agent(batch), [next_key(x) for x in self._reward_keys() if write]
        results = reader.on_rows(
            work,
            steps,
            writes=writes,
            order_matters=len(names) > 0 or lacks_inputs,
            must_be_a_rollout=burn_in > 0 or not any_shape,
        )
        if self.num_agents is not None:
            batches.write_to_agents(batch, steps, writes, self.num_agents)
        if write:
            self.dependents.refresh(batch, self, self.out_key)
        return results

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
        samples = [self._read(rows, next_key(x)) for x in self.training_keys] if terms else None
        if rows.steps.get(EPISODE_KEY, None) is not None:  # A TorchRL collector made these.
            batches.check_are_finite(values, self)
        if write and self.update_stats:
            self.observe(values, rows.valid)
        state = {name: first[name] for name in self.initial_state()}
        if state and batch.ndim == 1 and rows.done.shape[1] == 1:
            linked = self._reader().links(batch)  # A flat batch may hold slices.
            if linked is not None and (batches.is_in_a_graph() or linked.any()):
                state = self._chained_states(values, extras, state, linked)
        result = self._unroll(values, extras, samples, state, rows.starts, rows.valid, burn_in)
        return self._written(batch, rows, result, first) if write else result

    def _written(
        self, batch: TensorDictBase, rows: Rows, result: BonusStep, first: State
    ) -> BonusStep:
        """Write the rewards into the batch, and return ``result`` with the normaliser's state."""
        raw = blank(result.reward.float(), rows.valid)
        reward, carried = self._normalize(raw, first, rows.starts, rows.valid)
        batch.set(next_key(self.out_key), blank(reward, rows.valid).reshape(*batch.batch_size, 1))
        batch.set(next_key(self.raw_key), raw.reshape(*batch.batch_size, 1))
        return BonusStep(raw, result.losses, result.state | carried)

    # After a collector.

    @torch.no_grad()
    def follow(self, rollout: TensorDictBase) -> TensorDictBase:
        """Score the next ``[num_envs, T]`` steps of the same envs, as if the bonus were on them.

        The state is carried from the previous call, and the first call's rows must begin episodes.
        With a collector's ``"traj_ids"``, workers' rollouts may come in any order or layout.
        All steps are scored at once, which costs far less than one at a time on the env.
        """
        if placement.is_on_an_env(self):
            raise RuntimeError("This bonus is on an env already. Follow with `bonus.clone()`.")
        self._check_dtype()
        batches.check_is_a_rollout(rollout, self)
        rows = rollout if rollout.ndim > 1 else rollout.reshape(1, -1)
        steps, states = self.per_agent(rows), self.state_keys
        written = [*map(next_key, [*self._reward_keys(), *self.training_keys]), *states]
        written += [next_key(key) for key in states if rollout.get(next_key(key), None) is not None]
        pieces = self.carried.unbroken_pieces(steps, require(steps, next_key(self.done_key), self))
        for piece in pieces:
            self.follow_rows(piece)
        for key in written if len(pieces) > 1 else ():
            steps.set(key, torch.cat([piece.get(key) for piece in pieces], dim=steps.ndim - 1))
        if self.num_agents is not None:
            batches.write_to_agents(rows, steps, written, self.num_agents)
        for key in written if rows is not rollout else ():
            rollout.set(key, rows.get(key).reshape(*rollout.shape, *rows.get(key).shape[2:]))
        self.dependents.refresh(rollout, self, self.out_key)
        return rollout

    def follow_rows(self, steps: TensorDictBase) -> None:
        """As :meth:`follow`, where each row is one env's. A row of padding must be marked done."""
        reader, initial = self._reader(), self._whole_initial_state()
        rows = reader.rows(steps, reader.shape(steps))
        sides = (self.observation_key, next_key(self.observation_key))
        seen = [require(rows.steps, key, self) for key in sides] if self._remembers() else []
        restarted = self.carried.resume(rows, *seen)
        self._advance_memory(steps, rows, restarted)
        held = self.carried.tensors
        first = {
            name: select(restarted, x.expand(len(restarted), *x.shape), held.get(name, x))
            for name, x in initial.items()
        }
        after = self._score_rows(steps, rows, first, 0, write=True, terms=False).state
        for name, value in after.items():
            before = select(rows.starts, initial[name].expand_as(value), delay(value, first[name]))
            key, whole = sibling_key(self.out_key, name), (*steps.shape, *value.shape[2:])
            steps.set(key, before.reshape(whole))
            if steps.get(next_key(key), None) is not None:
                steps.set(next_key(key), value.reshape(whole))
        self.carried.pause(rows, after, *seen[1:])

    def _remembers(self) -> bool:
        """Whether a step's reward depends on the episode's earlier steps."""
        return len(self._whole_initial_state()) > 0

    def _advance_memory(self, rollout: TensorDictBase, rows: Rows, restarted: Tensor) -> None:
        """Advance any state that does not travel in the TensorDict."""

    # On an env.

    def score_step(self, *tensors: Tensor) -> dict[NestedKey, Tensor]:
        """Return what one env step writes, from the tensors that it reads, in one graph.

        To speed an env up, assign a compiled version of this method over it.
        """
        values = list(map(self.as_seen, self.read_keys, tensors))
        names, valid = [*self.reward_inputs, *self._whole_initial_state()], self._valid_in(tensors)
        named = dict(zip(names, tensors[len(values) :], strict=False))
        if self.update_stats:
            self.observe(values, None if valid is None else valid[:, 0])
        inputs = self.encode(*values) | {name: named[name] for name in self.reward_inputs}
        state = {name: named[name] for name in self.initial_state()}
        return self._step_outputs(self.step(inputs, state), named, valid)

    def _env_step_keys(self) -> list[NestedKey]:
        """Where the arguments of :meth:`score_step` are."""
        return [*self.read_keys, *self.reward_inputs.values(), *self.state_keys, *self._lost_keys]

    def _valid_in(self, tensors: tuple[Tensor, ...]) -> Tensor | None:
        """Return which of those steps count, as ``[B, 1]``, if some may not."""
        return ~tensors[-1] if self._lost_keys else None

    def _step_outputs(
        self, result: BonusStep, named: State, valid: Tensor | None
    ) -> dict[NestedKey, Tensor]:
        if result.reward.ndim != 1:
            raise ValueError(
                f"{type(self).__name__}.step must return a reward of shape [B], but gave "
                f"{list(result.reward.shape)}."
            )
        raw = blank(result.reward.float().unsqueeze(1), valid)
        # `_reset` has already restarted the rows that needed it.
        starts = torch.zeros_like(raw, dtype=torch.bool)
        reward, carried = self._normalize(raw, named, starts, valid)
        carried = {name: value.squeeze(1) for name, value in carried.items()}
        rewards = {self.out_key: blank(reward, valid), self.raw_key: raw}
        return rewards | self._as_entries(result.state | carried)

    def _outputs_at_reset(self) -> dict[NestedKey, Tensor]:
        zero = self.scale.new_zeros(1, dtype=torch.float32)
        state = self._as_entries(self._whole_initial_state())
        return {self.out_key: zero, self.raw_key: zero} | state

    def _scored_apart(self, envs: torch.Size) -> torch.Size:
        return envs if self.num_agents is None else torch.Size([*envs, self.num_agents])

    @torch.no_grad()
    def _step(self, before: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        envs = self._scored_apart(before.batch_size)

        def as_rows(key: NestedKey, chosen: Any) -> Any:
            if (value := chosen) is None:
                is_next = key_parts(key)[0] == "next"
                value = require(after, key[1:], self) if is_next else require(before, key, self)
            if self.num_agents is not None and not is_in_group_of(key, self.out_key):
                value = value.unsqueeze(before.ndim).expand(*envs, *value.shape[before.ndim :])
            return value if len(envs) == 1 else value.reshape(-1, *value.shape[len(envs) :])

        def read(key: Keys) -> Any:
            chosen = self._policy_action(before) if key == self.action_key else None
            if not isinstance(key, list):
                return as_rows(key, chosen)
            rows = {before_step(x): as_rows(x, None if chosen is None else chosen[x]) for x in key}
            return TensorDict(rows, [envs.numel()])

        for key, value in self.score_step(*map(read, self._env_step_keys())).items():
            after.set(key, value if len(envs) == 1 else value.reshape(*envs, *value.shape[1:]))
        return after

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        if tensordict.get("_reset", None) is None:
            self._check_dtype()
            placement.check_nothing_later_rewrites(self, self.observation_key, self.action_key)
            placement.check_sees_each_step(self, self.out_key, self.raw_key)
            self._check_weights_are_the_learners()
            self.dependents.note(self, self.out_key)
        # In a partial reset, the env keeps these values only in the rows that restart.
        rows = self._scored_apart(reset.batch_size)
        for key, value in self._outputs_at_reset().items():
            if key not in self._summed_keys:
                reset.set(key, value.detach().expand(*rows, *value.shape).clone())
        return reset

    def set_container(self, container: Any) -> None:
        super().set_container(container)
        if placement.is_on_an_env(self) and not _checking.get():
            token = _checking.set(True)
            try:
                self._check_env(self.parent)
            finally:
                _checking.reset(token)
                Transform.empty_cache(self)

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        self._note_neighbours()
        return super().transform_input_spec(input_spec)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        self._note_neighbours()
        output_spec = output_spec.clone()
        seen = output_spec["full_observation_spec"]
        require(seen, self.observation_key, self)
        rows = self._scored_apart(seen.shape)
        for key, value in self._outputs_at_reset().items():
            if any(key in part.keys(True) for part in output_spec.values()):
                raise ValueError(f"The env already has {key!r}. Give the bonus another out_key.")
            # A second reward makes `env.reward_key` raise, so it is one only where it has to be.
            spec = output_spec["full_reward_spec"] if key in self._summed_keys else seen
            spec[key] = Unbounded((*rows, *value.shape), seen.device, value.dtype)
        return output_spec

    def _note_neighbours(self) -> None:
        if placement.later_than(self):  # A clone in a later transform's parent keeps its notes.
            self.dependents.note(self, self.out_key)
            summed = [key for key in self._reward_keys() if placement.is_summed_later(self, key)]
            self._summed_keys = list(dict.fromkeys([*self._summed_keys, *summed]))

    # Copies and checkpoints. What is carried is saved, but a clone begins without it.

    def clone(self) -> Self:
        twin = super().clone()
        twin.carried = Carried()
        twin._drop_compiled_methods(vars(twin))
        return twin

    def for_evaluation(self) -> Self:
        """Return a clone that scores as this bonus does, and changes nothing that they share."""
        twin = self.clone()
        twin.update_stats = False
        return twin

    def __getstate__(self) -> dict[str, Any]:
        self._drop_compiled_methods(state := dict(super().__getstate__()))
        return state

    def _drop_compiled_methods(self, attributes: dict[str, Any]) -> None:
        """A compiled method is bound to the bonus that it was made from, and not to a copy."""
        for name in list(attributes):
            if inspect.isfunction(getattr(type(self), name, None)) or name == "_compiled_call_impl":
                del attributes[name]

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        self.carried.move(function)
        return super()._apply(function, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        destination.update({prefix + CARRIED + x: y for x, y in self.carried.tensors.items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        own = prefix + CARRIED
        saved = {x.removeprefix(own): state.pop(x) for x in list(state) if x.startswith(own)}
        self._load_carried({name: value.to(self.scale.device) for name, value in saved.items()})
        super()._load_from_state_dict(state, prefix, *rest)

    def _load_carried(self, saved: State) -> None:
        self.carried.keep(saved)
