import pytest
import torch
from torchrl.envs import GymEnv

from tests import own_parts
from tests.own_parts import Change, Rebuild
from trl_explore.envs import Labyrinth
from trl_explore.testing import check_bonus
from trl_explore.transforms import BonusStep, EpisodicCountReward


@pytest.mark.filterwarnings("error:.*(cannot be compiled|only zeros|reinit_at)")
@pytest.mark.parametrize(
    ("kind", "make_env", "kwargs"),
    [
        (Change, (), {"power": 2}),
        (Rebuild, (lambda: GymEnv("CartPole-v1"),), {"width": 3}),
        (own_parts.FirstVisit, (lambda: Labyrinth(num_envs=2),), {}),
        (EpisodicCountReward, (), {"lifelong": True, "capacity": 1000}),
    ],
)
def test_a_sound_bonus_passes_and_the_random_state_is_kept(kind, make_env, kwargs):
    before = torch.get_rng_state()
    check_bonus(kind, *make_env, **kwargs)
    assert torch.get_rng_state().equal(before)


class Column(Change):
    def step(self, inputs, state):
        return BonusStep(inputs["change"].unsqueeze(-1), {}, state)


class CentredOnItsBatch(Change):
    def step(self, inputs, state):
        return BonusStep(inputs["change"] - inputs["change"].mean(), {}, state)


class Detached(Rebuild):
    def encode(self, *values):
        return {"error": super().encode(*values)["error"].detach()}


class NeverRestarts(Rebuild):
    def scan(self, inputs, state, starts):
        return super().scan(inputs, state, torch.zeros_like(starts))


class Unregistered(Change):
    def __init__(self, **options):
        super().__init__(power=torch.rand(()) + 0.5, **options)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Column, r"reward of shape \[B\]"),
        (CentredOnItsBatch, "let no row depend on another"),
        (Detached, "loss_rebuild has no gradient"),
        (NeverRestarts, "scores differently"),
        (Unregistered, "Register each tensor"),
        (own_parts.DropsOptions, "out_key was ignored"),
        (own_parts.Counting, "Keep all that a step remembers in `state`"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
def test_a_broken_promise_is_named(kind, message):
    with pytest.raises(AssertionError, match=message):
        check_bonus(kind)


def test_a_bonus_that_cannot_be_compiled_gets_a_warning():
    with pytest.warns(UserWarning, match="Branching cannot be compiled"):
        check_bonus(own_parts.Branching)


def test_an_instance_is_refused():
    with pytest.raises(TypeError, match="subclass of IntrinsicReward"):
        check_bonus(Change())
    with pytest.raises(TypeError, match="function that makes one"):
        check_bonus(Change, Labyrinth())
