"""What every bonus promises. Each check's docstring is the message for a bonus that fails it."""

import copy
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical
from torchrl.envs import EnvBase, SerialEnv, StepCounter

from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs.tasks.tensor_env import TensorEnv
from trl_explore.modules import steps_compiled_with
from trl_explore.modules.scan import compile_apart
from trl_explore.objectives import IntrinsicLoss
from trl_explore.runs.compile.user_parts import UserParts
from trl_explore.runs.states import randomness_set_aside
from trl_explore.transforms import (
    EpisodicReward,
    IntrinsicReward,
    MeanStdNormalizer,
    ReturnNormalizer,
)
from trl_explore.transforms.bonuses.inspection import dry_run
from trl_explore.transforms.keys import MASK_KEY, next_key

STEPS, _LONGEST_EPISODE = 24, 9


class NoiseEnv(TensorEnv):
    """Three envs with random observations, some of which repeat, in episodes of random length."""

    def __init__(self) -> None:
        super().__init__(3, Bounded(0.0, 1.0, (4,)), Categorical(3), None, "cpu")

    def _first_states(self) -> dict[str, Tensor]:
        return {"seen": (2 * self._uniform(4)).floor() / 2 + 0.25}

    def _observe(self) -> Tensor:
        return self.states["seen"]

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._advance(tensordict, **self._first_states())
        terminated, truncated = (self._uniform(2) < 0.1).split(1, dim=1)
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        outcome = {"observation": self._observe(), "reward": self._uniform(1), **flags}
        return TensorDict(outcome, self.batch_size)


@dataclass
class Trial:
    kind: type[IntrinsicReward]
    make_env: Callable[[], EnvBase]
    kwargs: dict[str, Any]

    def attach(self, **options: Any) -> tuple[EnvBase, IntrinsicReward]:
        """Return a new env with a new bonus on it. Its statistics stand still unless asked."""
        env = self.make_env()
        if not env.batch_size:
            env.close()
            env = SerialEnv(2, self.make_env)
        env.set_seed(0)
        env = env.append_transform(StepCounter(_LONGEST_EPISODE, step_count_key="checked_steps"))
        options = copy.deepcopy(self.kwargs) | {"update_stats": False} | options
        bonus = self.kind.from_env(env, **options)
        dry_run(bonus, env)
        return env.append_transform(bonus), bonus

    def played(self, **options: Any) -> tuple[IntrinsicReward, TensorDictBase]:
        """Return a new bonus, and ``[B, T]`` steps that it scored on the env, from a reset on."""
        env, bonus = self.attach(**options)
        with closing(env):
            rollout = env.rollout(STEPS, break_when_any_done=False).contiguous()
        if isinstance(bonus, EpisodicReward):
            bonus.clear_lasting_memory()
        return bonus.clone(), rollout


def stored_keys(bonus: IntrinsicReward) -> list[NestedKey]:
    """Return what the bonus wrote on the env, and reads again in a batch."""
    factor = [next_key(bonus.factor_key)] if isinstance(bonus, EpisodicReward) else []
    return [*bonus.state_keys, *factor]


def rescored(bonus: IntrinsicReward, batch: TensorDictBase) -> Tensor:
    unscored = batch.exclude(next_key(bonus.out_key), next_key(bonus.raw_key)).clone()
    return bonus(unscored)[next_key(bonus.out_key)]


def scored_afresh(bonus: IntrinsicReward, episodes: TensorDictBase) -> Tensor:
    """Score rows that begin with episodes, from their transitions alone."""
    twin = bonus.clone()
    twin.start_state = "initial"
    return rescored(twin, episodes.exclude(*stored_keys(bonus)))


def _require(is_so: Any, otherwise: str) -> None:
    if not is_so:
        raise AssertionError(otherwise)


def _same(got: Any, expected: Any, otherwise: str) -> None:
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-3, msg=otherwise)


def runs_on_an_env(trial: Trial) -> None:
    """It is built by `from_env(env, **options)`, and gives each env one finite number a step."""
    bonus, rollout = trial.played()
    reward = rollout[next_key(bonus.out_key)]
    _require(reward.isfinite().all(), "Some rewards are NaN or infinite.")
    if not reward.any():
        warnings.warn(
            f"{trial.kind.__name__} gave only zeros, so the checks show little.", stacklevel=3
        )


def takes_the_shared_options(trial: Trial) -> None:
    """It passes its `**options` on, so that the bonus is `scale * clip(normalizer(raw))`."""
    options = {"normalizer": MeanStdNormalizer(), "scale": 0.5, "clip": 1.0, "out_key": "other"}
    bonus, rollout = trial.played(**options)
    _require(bonus.out_key == "other", "out_key was ignored.")
    bonus.update_stats = True
    raw = bonus(rollout)[next_key(bonus.raw_key)]
    if raw.std() > 1e-5:
        expected = 0.5 * ((raw - raw.mean()) / raw.std(correction=0)).clamp(-1, 1)
        _same(rollout["next", "other"], expected, "normalizer, scale or clip was ignored.")


def scores_a_batch_as_the_env_did(trial: Trial) -> None:
    """A stored batch scores as the env did. Keep all that a step remembers in `state`, sample no
    random numbers, and let no row depend on another."""
    bonus, rollout = trial.played()
    expected = rollout[next_key(bonus.out_key)]
    _same(rescored(bonus, rollout), expected, "The whole rollout scores differently.")
    _same(rescored(bonus, rollout[:1, 7:]), expected[:1, 7:], "A part of it scores differently.")
    _same(scored_afresh(bonus, rollout), expected, "It scores differently from `initial_state`.")


def forgets_at_a_reset(trial: Trial) -> None:
    """An episode's bonus depends on no other episode. An own `scan` must restart at `starts`."""
    bonus, rollout = trial.played()
    if getattr(bonus, "outlasts_episodes", False):
        return
    row = rollout[:1]
    second = int(row[next_key(bonus.done_key)].flatten().nonzero()[0]) + 1
    expected = row[next_key(bonus.out_key)][:, second:]
    _same(scored_afresh(bonus, row[:, second:]), expected, "It scores differently on its own.")


def changes_nothing_but_its_outputs(trial: Trial) -> None:
    """With `update_stats=False`, scoring changes neither the bonus nor its inputs, in train or eval
    mode. Move statistics in `observe`, and change no argument in place."""
    bonus, rollout = trial.played()
    before, batch = copy.deepcopy(bonus.state_dict()), rollout.clone()
    for is_training in (True, False):
        IntrinsicLoss(bonus.train(is_training))(bonus(batch))
        for key, value in rollout.items(True, True):
            _same(batch[key], value, f"{key!r} changed, with training={is_training}.")
        for name, value in before.items():
            _require(value.equal(bonus.state_dict()[name]), f"{name} changed.")


def declares_what_replay_must_keep(trial: Trial) -> None:
    """Replay needs only `state_keys` and `step_keys`, besides observations and actions."""
    bonus, rollout = trial.played()
    key = next_key(bonus.out_key)
    _same(rescored(bonus, rollout.select(*bonus.in_keys)), rollout[key], "in_keys is incomplete.")
    buffer = SequenceReplayBuffer(
        2 * rollout.numel(),
        unroll=4,
        burn_in=2,
        observation_keys=[bonus.observation_key],
        state_keys=bonus.state_keys,
        step_keys=[bonus.action_key, key, *bonus.step_keys],
    )
    buffer.extend(rollout)
    windows = buffer[:]
    real = windows[MASK_KEY]
    _same(rescored(bonus, windows)[real], windows[key][real], "Windows score differently.")


def ignores_padding(trial: Trial) -> None:
    """Padding changes no reward, statistic or gradient. In `observe`, count only `valid` steps."""
    bonus, clean = trial.played()
    real = torch.ones(clean.shape, dtype=torch.bool, device=bonus.scale.device)
    real[0, :5] = real[-1, -4:] = False
    dirty, results = clean.set(MASK_KEY, real).clone(), []
    for value in (dirty[key] for key in {*bonus.read_keys, *stored_keys(bonus)}):
        value[~real] = torch.nan if value.is_floating_point() else 99
    for batch in (clean, dirty):
        scorer = copy.deepcopy(bonus)
        scorer.update_stats = True
        total = sum(IntrinsicLoss(scorer, rescore=True)(batch).values(), torch.zeros(()))
        if total.requires_grad:
            total.backward()
        gradients = [x.grad for x in scorer.parameters() if x.grad is not None]
        results.append((total, batch[next_key(bonus.out_key)], gradients))
    _same(results[1], results[0], "NaN in the padding reached a result.")


def learns(trial: Trial) -> None:
    """Its `loss_*` terms are shaped like the reward, have gradients, and fall with training."""
    bonus, rollout = trial.played()
    terms = bonus.score(rollout, write=False)
    if bonus.loss_keys is not None:
        _require({*terms} == {*bonus.loss_keys}, f"It yields {[*terms]}, and not its loss_keys.")
    names = [name for name in terms if name.startswith("loss_")]
    weights = [x for x in bonus.trained_part().parameters() if x.requires_grad]
    if not names:
        if weights:
            message = f"{trial.kind.__name__} has no loss_* term, so its weights will not learn."
            warnings.warn(message, stacklevel=3)
        return
    loss, optimizer, history = IntrinsicLoss(bonus), torch.optim.Adam(weights, 3e-3), []
    for _ in range(30):
        optimizer.zero_grad()
        (total := sum(loss(rollout).select(*names).values(), torch.zeros(()))).backward()
        optimizer.step()
        history.append(total.item())
    _require(history[-1] < history[0], f"The loss went from {history[0]} to {history[-1]}.")


def is_restored_by_its_state_dict(trial: Trial) -> None:
    """Its `state_dict` restores it, also between the rollouts that it follows. Register each tensor
    that it keeps as a parameter or a buffer."""
    bonus, rollout = trial.played(normalizer=ReturnNormalizer())
    key = next_key(bonus.out_key)
    for expected in rollout.split([1, 7, STEPS - 8], dim=1):
        saved = copy.deepcopy(bonus.state_dict())
        bonus = trial.played(normalizer=ReturnNormalizer())[0]
        bonus.load_state_dict(saved)
        followed = bonus.follow(expected.exclude(key, *stored_keys(bonus)).clone())
        _same(followed[key], expected[key], "A restored copy scores differently.")


def can_be_reinitialized(trial: Trial) -> None:
    """`reset_networks` works."""
    bonus, _ = trial.played()
    with torch.no_grad():
        before = {name: x.add_(1).clone() for name, x in bonus.named_parameters()}
    bonus.reset_networks()
    if kept := [name for name, x in bonus.named_parameters() if x.equal(before[name])]:
        warnings.warn(
            f"bonus.reinit_at will leave {', '.join(kept)} as they are: give their module a "
            "reset_parameters() method.",
            stacklevel=3,
        )


def compiles(trial: Trial) -> None:
    """Compiled, it gives what it gives eagerly."""
    bonus, rollout = trial.played(update_stats=True)
    batch, parts = rollout[:, :6].contiguous(), UserParts()
    eager, twin = (IntrinsicLoss(copy.deepcopy(bonus), burn_in=2, rescore=True) for _ in range(2))
    parts.add(eager)
    before, key = parts.snapshot(), next_key(bonus.out_key)
    expected = (eager(first := batch.clone()).to_dict(), first[key])
    try:
        if changed := parts.changed_since(before):
            raise RuntimeError(changed[1])
        with steps_compiled_with("aot_eager"):
            results = compile_apart(lambda steps: twin(steps), backend="aot_eager")(batch)
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        warnings.warn(
            f"{trial.kind.__name__} cannot be compiled, so recipes will run it eagerly: {reason}",
            stacklevel=3,
        )
        return
    _same((results.to_dict(), batch[key]), expected, "The two differ.")


CHECKS = (
    runs_on_an_env,
    takes_the_shared_options,
    scores_a_batch_as_the_env_did,
    forgets_at_a_reset,
    changes_nothing_but_its_outputs,
    declares_what_replay_must_keep,
    ignores_padding,
    learns,
    is_restored_by_its_state_dict,
    can_be_reinitialized,
    compiles,
)


def check_bonus(
    kind: type[IntrinsicReward],
    make_env: Callable[[], EnvBase] = NoiseEnv,
    /,
    **kwargs: Any,
) -> None:
    """Check that a bonus keeps the promises that training code relies on.

    It raises ``AssertionError`` with each promise that is broken. What only limits the bonus, such
    as code that cannot be compiled, gives a warning. It takes a few seconds, and needs no test
    framework.

    Args:
        kind: the class, which is built with ``kind.from_env(env, **kwargs)``.
        make_env: returns a new env that suits the bonus. The default has vectors of four floats and
            three discrete actions. Episodes are cut short, so that many of them end.

    Example:
        >>> from trl_explore.transforms import BonusStep
        >>> class Distance(IntrinsicReward):
        ...     def encode(self, observation, action, next_observation):
        ...         return {"distance": (next_observation - observation).norm(dim=-1)}
        ...     def step(self, inputs, state):
        ...         return BonusStep(inputs["distance"], {}, state)
        >>> check_bonus(Distance)
    """
    if not (isinstance(kind, type) and issubclass(kind, IntrinsicReward)):
        raise TypeError(f"check_bonus takes a subclass of IntrinsicReward, but got {kind!r}.")
    if isinstance(make_env, EnvBase):
        raise TypeError("check_bonus needs several envs: pass a function that makes one.")
    failures: list[tuple[str, Exception]] = []
    with randomness_set_aside():
        for check in CHECKS:
            torch.manual_seed(0)
            try:
                check(Trial(kind, make_env, kwargs))
            except Exception as error:
                failures.append((" ".join(str(check.__doc__).split()), error))
                if check is CHECKS[0]:  # The others would fail in the same way.
                    break
    if failures:
        lines = [f"- {promise}\n  {_first_lines(error)}" for promise, error in failures]
        raise AssertionError(
            "\n".join([f"{kind.__name__} breaks these promises:", *lines])
        ) from failures[0][1]


def _first_lines(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, AssertionError) else f"{type(error).__name__}: {text}"
