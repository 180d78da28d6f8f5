"""Each loss and bonus declares the keys that it really reads and returns."""

import pytest
import torch
from torch.testing import assert_close

from tests.compile.cases import CASES
from tests.transforms.test_contract import BONUSES
from trl_explore.transforms.keys import key_parts, next_key


@pytest.mark.parametrize("name", [name for name in CASES if "Loss" in name])
def test_a_loss_needs_only_its_in_keys_and_returns_its_out_keys(name):
    loss, batch = CASES[name]()
    assert set(loss(batch.select(*loss.in_keys).clone()).keys()) == set(loss.out_keys)


@pytest.mark.parametrize("name", ["R2D2Loss", "NStepDQNLoss", "NStepDDPGLoss", "DreamerModelLoss"])
def test_in_keys_follow_set_keys(name):
    loss, _ = CASES[name]()
    loss.set_keys(reward="total")
    assert ("next", "total") in loss.in_keys and ("next", "reward") not in loss.in_keys


@pytest.mark.parametrize("kind", BONUSES)
def test_a_bonus_needs_each_of_its_in_keys_and_no_other(kind):
    bonus, rollout = CASES[kind.__name__]()
    bonus.update_stats = False
    scored = bonus(rollout.select(*bonus.in_keys).clone())
    assert_close(scored["next", bonus.out_key], bonus(rollout)["next", bonus.out_key])
    written = set(map(key_parts, scored.keys(True, True))) - set(map(key_parts, bonus.in_keys))
    assert written <= set(map(next_key, bonus.out_keys)) <= set(rollout.keys(True, True))
    # With its factor stored, such a bonus needs no observation.
    for key in [] if getattr(bonus, "is_factor_alone", False) else bonus.in_keys:
        with pytest.raises(KeyError), torch.no_grad():
            bonus(rollout.select(*bonus.in_keys).exclude(key))
