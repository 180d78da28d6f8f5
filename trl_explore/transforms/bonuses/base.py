"""The base class of every exploration bonus."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, Transform

from trl_explore.modules.custom_encoder import update_batch_norm
from trl_explore.modules.scan_operator import LoopOwner, register_loop_owner
from trl_explore.transforms import placement
from trl_explore.transforms.batches import Rows, sequence_shape
from trl_explore.transforms.bonuses import _agents, _following, _on_batches, _on_env, _scan
from trl_explore.transforms.bonuses._dependents import Dependents
from trl_explore.transforms.bonuses.options import Option
from trl_explore.transforms.bonuses.step import BonusStep
from trl_explore.transforms.keys import Keys, members, next_key, sibling_key, specs_of
from trl_explore.transforms.networks import redraw
from trl_explore.transforms.normalizers import RewardNormalizer, State
from trl_explore.transforms.units import ObservationView

CARRIED = "carried."


class IntrinsicReward(Transform):
    """An exploration bonus: a pure recurrence whose state travels in the TensorDict.

    On an env it scores each step. Called on a batch, or appended to a replay buffer, it scores that
    batch with the current weights. Either way it scores the true next observation, restarts with
    each episode, and leaves the task's reward alone.

    A subclass writes :meth:`encode` and :meth:`step`, :meth:`initial_state` if it has a state, and
    :meth:`from_env` if its networks depend on the env. ``testing.check_bonus`` tests it.

    It reads the observation, the action, the next observation, ``("next", "done")`` and its own
    state; in a batch also ``"is_init"`` and ``("collector", "mask")``, if present. Under ``"next"``
    it writes ``out_key``, which is ``scale * clip(normalizer(raw))``, and ``<out_key>_raw``. On an
    env it also writes each entry of its state as ``<out_key>_<name>``.

    Args:
        normalizer: brings the raw bonus to a steady scale. None leaves it as it is.
        scale: multiplies the bonus last. It becomes a buffer: change it in place.
        final_scale: with ``decay_frames``, the scale that :meth:`anneal` moves to linearly.
        decay_frames: the frames that takes.
        clip: the bound on the normalised bonus's size.
        update_stats: whether scoring moves the normaliser's statistics. It is a plain attribute,
            which ``train()`` and ``eval()`` leave alone. Scoring changes nothing else.
        start_state: where each row of a batch begins: from the state ``"stored"`` with its first
            step, or from the ``"initial"`` one.
        observation_key: what is scored. For a composite or a list of keys, :meth:`encode` gets
            TensorDicts.
        action_key: the action taken, likewise.
        done_key: the flag that ends an episode.
        out_key: the bonus's name. Give each of several bonuses its own. Under a group of agents,
            as ``("agents", "intrinsic_reward")`` is, each agent gets its own reward and memory.

    Attributes:
        options: the arguments that a recipe offers as ``bonus.*`` keys, with their meanings.
        loss_keys: the names of the terms that its steps yield, which ``IntrinsicLoss`` declares.
        term_suffix: ``IntrinsicLoss`` appends it to those names, to tell them from another's.
        needs_encoder_loss: whether its losses leave its ``encoder`` untrained, so that a recipe
            trains that with a self-supervised loss.
        is_model_error: whether the raw bonus is a world model's error, as Curious Replay needs.
        reads_elapsed: whether it uses ``("next", "elapsed")``, which a recipe must provide.
        reads_policy: whether it reads the policy's logits, which only PPO has.
        view: if set, an :class:`ObservationView` that each observation passes before
            :meth:`encode`. The networks must have been made for its ``spec``.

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

    options: ClassVar[Mapping[str, Option]] = {}
    loss_keys: Sequence[str] | None = None
    needs_encoder_loss = is_model_error = reads_elapsed = reads_policy = False
    allow_in_workers, term_suffix = False, ""

    scale: Tensor
    annealed: Tensor | None
    num_agents: int | None = None
    _chosen_action: Tensor | None = None
    __slots__ = LoopOwner.__slots__

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        register_loop_owner(bonus := super().__new__(cls))
        return bonus

    def __init__(
        self,
        *,
        normalizer: RewardNormalizer | None = None,
        scale: float = 1.0,
        final_scale: float | None = None,
        decay_frames: int | None = None,
        clip: float | None = None,
        update_stats: bool = True,
        start_state: Literal["stored", "initial"] = "stored",
        observation_key: Keys = "observation",
        action_key: Keys = "action",
        done_key: NestedKey = "done",
        out_key: NestedKey = "intrinsic_reward",
    ) -> None:
        if start_state not in ("stored", "initial"):
            raise ValueError(f"start_state must be 'stored' or 'initial', got {start_state!r}.")
        if clip is not None and clip <= 0:
            raise ValueError(f"clip must be positive or None, got {clip}.")
        if (final_scale is None) != (decay_frames is None) or (
            decay_frames is not None and decay_frames < 1
        ):
            raise ValueError("A schedule needs both final_scale and a positive decay_frames.")
        super().__init__()
        self.out_key, self.raw_key = out_key, sibling_key(out_key, "raw")
        self.normalizer = normalizer or RewardNormalizer()
        # A setting and not a weight: loading another run's weights must leave it alone.
        self.register_buffer("scale", torch.tensor(float(scale)), persistent=False)
        self.final_scale, self.decay_frames = final_scale, decay_frames
        self.register_buffer("annealed", None if decay_frames is None else torch.zeros(()))
        self.clip, self.update_stats, self.start_state = clip, update_stats, start_state
        self.observation_key, self.action_key, self.done_key = observation_key, action_key, done_key
        self.expected_shapes: dict[NestedKey, torch.Size] = {}
        self.carried: State = {}
        self.waiting: dict[int, State] = {}  # What other workers' unfinished episodes carry.
        self.dependents, self.summed_keys = Dependents(), list[NestedKey]()
        self.view: ObservationView | None = None

    # What a subclass writes.

    @classmethod
    def from_env(cls, env: EnvBase, **options: Any) -> Self:
        """Build the bonus for an env. Override this to size networks from the env's specs."""
        return cls(**options).sized_for(env)

    def encode(self, *values: Any, **_: Any) -> State:
        """Compute features for all time steps at once. Put your network's forward pass here.

        It gets the observation, the action and the next observation, or else :attr:`read_keys`,
        with one or two leading dimensions.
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
        return _scan.scan_steps(self, inputs, state, starts)

    @property
    def read_keys(self) -> list[NestedKey]:
        """Where the arguments of :meth:`encode` are. Override it to read others."""
        return [self.observation_key, self.action_key, next_key(self.observation_key)]

    @property
    def reward_inputs(self) -> dict[str, NestedKey]:
        """What only the reward needs. Each joins :meth:`step`'s inputs, unless just training."""
        return {}

    @property
    def training_keys(self) -> list[NestedKey]:
        """What it writes under ``"next"`` for its own losses to read, besides its state."""
        return []

    def training_inputs(self, values: list[Tensor], valid: Tensor) -> State:
        """Return what only the losses need. It joins :meth:`step`'s inputs when they are wanted.

        ``values`` is what :meth:`encode` got, and ``valid`` is ``[B, T]``, false in padding.
        """
        return {}

    def observe(self, values: list[Tensor], valid: Tensor | None) -> None:
        """Move any statistics of what :meth:`encode` is about to get. ``update_stats`` rules it."""
        encoder = getattr(self, "encoder", None)
        if isinstance(encoder, nn.Module) and not self.needs_encoder_loss:
            is_tensor = isinstance(values[0], Tensor)
            shape = self.expected_shapes.get(self.observation_key, ()) if is_tensor else ()
            update_batch_norm(encoder, values[0], valid, len(shape))

    def trained_part(self) -> nn.Module:
        """Return the module whose weights the bonus's own losses train."""
        return self

    def check_settings(self, env: EnvBase) -> None:
        """Raise ``ValueError`` for options that cannot learn on this env. Recipes call it."""

    # What a user calls.

    def sized_for(self, env: EnvBase) -> Self:
        """End ``from_env``: note the shapes that the networks take, and join the env's device."""
        keys = (self.observation_key, self.action_key)
        specs = zip(keys, specs_of(env, *keys, self.out_key), strict=True)
        self.expected_shapes = {key: x.shape for key, x in specs if not isinstance(key, list)}
        self._check_env(env)
        return self.to(env.device)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Score a batch in place, without gradients."""
        return _on_batches.rescore(self, tensordict)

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
        return _on_batches.score(self, batch, burn_in, write, any_shape)

    def follow(self, rollout: TensorDictBase) -> TensorDictBase:
        """Score the next ``[num_envs, T]`` steps of the same envs, as if the bonus were on them.

        The state is carried from the previous call, and the first call's rows must begin episodes.
        With a collector's ``"traj_ids"``, workers' rollouts may come in any order or layout.
        All steps are scored at once, which costs far less than one at a time on the env.
        """
        return _following.follow(self, rollout)

    def anneal(self, frames: int) -> None:
        """Move the scale to where its schedule has it after ``frames``, if it has a schedule."""
        if self.annealed is not None and self.decay_frames is not None:
            self.annealed.fill_(min(1.0, frames / self.decay_frames))

    def sequence_shape(self, batch: TensorDictBase) -> torch.Size:
        """Return the ``[B, T]`` that a batch is scored as."""
        return sequence_shape(self._per_agent(batch), self.observation_key, self.done_key, self)

    @property
    def is_on_an_env(self) -> bool:
        try:
            return self.container is not None
        except ValueError:  # TorchRL's answer when it is on a replay buffer.
            return False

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

    def initial_entries(self) -> dict[NestedKey, Tensor]:
        """Return what :attr:`state_keys` hold at an episode's start."""
        return dict(zip(self.state_keys, self._whole_initial_state().values(), strict=True))

    @property
    def step_keys(self) -> list[NestedKey]:
        """The keys that replay must keep with each step, besides observations and actions."""
        return [*self.reward_inputs.values(), *map(next_key, self.training_keys)]

    def reset_networks(self) -> None:
        """Re-initialise every weight and statistic, in place. Episodes go on as they were.

        Clear the optimiser's moments too.
        """
        redraw(self)

    def score_step(self, *tensors: Tensor) -> dict[NestedKey, Tensor]:
        """Return what one env step writes, from the tensors that it reads, in one graph.

        To speed an env up, assign a compiled version of this method over it.
        """
        values = list(map(self._as_seen, self.read_keys, tensors))
        rest = tensors[len(values) :]
        named = dict(zip([*self.reward_inputs, *self._whole_initial_state()], rest, strict=True))
        if self.update_stats:
            self.observe(values, None)
        inputs = self.encode(*values) | {name: named[name] for name in self.reward_inputs}
        state = {name: named[name] for name in self.initial_state()}
        return self._step_outputs(self.step(inputs, state), named)

    # TorchRL's hooks, and what a subclass with a memory extends.

    _inv_call, _reset_on_native_autoreset = placement.note_action, placement.refuse_native_autoreset
    _check_env, _score_rows = _on_env.check_env, _on_batches.score_rows
    _flat_step, _sized_for, _per_agent = _scan.flat_step, sized_for, _agents.per_agent

    def set_container(self, container: Any) -> None:
        super().set_container(container)
        _on_env.check_parent(self)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return _on_env.step(self, tensordict, next_tensordict)

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        return _on_env.reset(self, tensordict, reset)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        return _on_env.with_outputs(self, output_spec)

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        _on_env.note_neighbours(self)
        return super().transform_input_spec(input_spec)

    def _check_dtype(self) -> None:
        if self.scale.dtype not in (torch.float32, torch.float64):
            raise TypeError(
                f"A bonus keeps float32 or float64 weights, and not {self.scale.dtype}. For half "
                "precision, call it under torch.autocast."
            )

    def _follow(self, rollout: TensorDictBase, rows: Rows, restarted: Tensor) -> None:
        """Advance any state that does not travel in the TensorDict."""

    def _as_seen(self, key: NestedKey, value: Any) -> Any:
        is_observation = key in (self.observation_key, next_key(self.observation_key))
        return self.view(value) if self.view is not None and is_observation else value

    def _observation_spec(self, env: EnvBase) -> TensorSpec:
        """The spec of what :meth:`encode` gets."""
        spec = specs_of(env, self.observation_key, self.action_key, self.out_key)[0]
        return spec if self.view is None else self.view.spec

    def _reward_keys(self) -> list[NestedKey]:
        return [self.out_key, self.raw_key]

    def _step_outputs(self, result: BonusStep, named: State) -> dict[NestedKey, Tensor]:
        if result.reward.ndim != 1:
            raise ValueError(
                f"{type(self).__name__}.step must return a reward of shape [B], but gave "
                f"{list(result.reward.shape)}."
            )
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
        return self._scaled(reward), carried

    def _scaled(self, reward: Tensor) -> Tensor:
        if self.clip is not None:
            reward = reward.clamp(-self.clip, self.clip)
        scale = self.scale
        if self.annealed is not None and self.final_scale is not None:
            scale = scale + self.annealed * (self.final_scale - scale)
        return scale.to(reward.dtype) * reward

    def _step_keys(self) -> list[NestedKey]:
        return [*self.read_keys, *self.reward_inputs.values(), *self.state_keys]

    def _outputs(self, reward: Tensor, raw: Tensor, state: State) -> dict[NestedKey, Tensor]:
        named = {sibling_key(self.out_key, name): value for name, value in state.items()}
        return {self.out_key: reward, self.raw_key: raw, **named}

    def _outputs_at_reset(self) -> dict[NestedKey, Tensor]:
        zero = self.scale.new_zeros(1, dtype=torch.float32)
        return self._outputs(zero, zero, self._whole_initial_state())

    # State that belongs to particular envs' episodes. It is saved, but a clone begins without it.

    def carry(self, state: dict[str, Tensor]) -> None:
        """Keep ``state``: in place where it fits, so that a compiled step sees it."""
        for name, value in state.items():
            old = self.carried.get(name)
            if old is not None and (old.shape, old.device) == (value.shape, value.device):
                old.copy_(value)
            else:
                with torch.inference_mode(False):  # Or it could not be changed outside that mode.
                    self.carried[name] = value.detach().clone().contiguous()

    def clone(self) -> Self:
        twin = super().clone()
        twin.carried, twin.waiting = {}, {}
        _drop_compiled_methods(twin, vars(twin))
        return twin

    def for_evaluation(self) -> Self:
        """Return a clone that scores as this bonus does, and changes nothing that they share."""
        twin = self.clone()
        twin.update_stats = False
        return twin

    def __getstate__(self) -> dict[str, Any]:
        _drop_compiled_methods(self, state := dict(super().__getstate__()))
        return state

    def _apply(self, function: Any, recurse: bool = True) -> Self:
        moved = {name: value.to(function(value[:0]).device) for name, value in self.carried.items()}
        self.carried.update(moved)
        return super()._apply(function, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + CARRIED + name: x for name, x in self.carried.items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        device, own = next(self.buffers()).device, prefix + CARRIED
        saved = [key for key in state if key.startswith(own)]
        self.carry({key.removeprefix(own): state.pop(key).to(device) for key in saved})
        super()._load_from_state_dict(state, prefix, *rest)


def _drop_compiled_methods(bonus: IntrinsicReward, attributes: dict[str, Any]) -> None:
    """A compiled method is bound to the bonus that it was made from, and not to a copy."""
    for name in list(attributes):
        if inspect.isfunction(getattr(type(bonus), name, None)) or name == "_compiled_call_impl":
            del attributes[name]
