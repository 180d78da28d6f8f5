import subprocess
import sys

import numpy as np
import pytest
import torch
from torchrl.data import TensorDictPrioritizedReplayBuffer

from tests.data.test_sequence_buffer import filled, tagged_stream
from trl_explore.data.priority_table import PriorityTable

STREAM = tagged_stream([[5], [9]], 200)


def shares(buffer, draws=40_000):
    index = buffer.sample(draws)["index"][:, 0]
    return (index - buffer.storage.live().start).bincount(minlength=len(buffer)).numpy() / draws


def test_it_builds_and_follows_priorities_without_torchrls_extension():
    script = """
import sys
sys.modules["torchrl._torchrl"] = None
import torch
from trl_explore.data.priority_table import PriorityTable
from trl_explore.data import SequenceReplayBuffer
from trl_explore.envs import Labyrinth
buffer = SequenceReplayBuffer(100, unroll=4, alpha=1.0)
buffer.update_priority(buffer.extend(Labyrinth().rollout(8)), torch.tensor([1.0, 3.0]))
print(buffer.sample(20_000)["index"].float().mean().item())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("alpha", [0.0, 0.9])
def test_draws_follow_the_priorities_also_after_wrapping(alpha):
    buffer = filled(STREAM, 60, unroll=4, alpha=alpha)
    assert isinstance(buffer, TensorDictPrioritizedReplayBuffer)
    priorities = np.arange(len(buffer), dtype=float)
    buffer.update_priority(list(buffer.storage.live()), priorities)
    np.testing.assert_allclose(
        shares(buffer), priorities**alpha / sum(priorities**alpha), atol=0.01
    )


@pytest.mark.parametrize("alpha", [0.1, 0.9])
def test_extreme_priorities_in_a_part_filled_buffer(alpha):
    buffer = filled(STREAM[:, :40], 10_000, unroll=4, alpha=alpha, beta=0.6)
    priorities = np.logspace(-8, 6, 20)
    buffer.update_priority(torch.arange(20), priorities)
    batch = buffer.sample(20_000)
    index = batch["index"][:, 0].numpy()
    assert index.min() >= 0 and index.max() < 20
    mass = (priorities + 1e-8) ** alpha
    weights = (20 * mass[index] / mass.sum()) ** -0.6
    np.testing.assert_allclose(batch["priority_weight"][:, 0], weights / weights.max(), rtol=1e-6)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0])
def test_a_bad_priority_is_refused_and_changes_nothing(bad):
    buffer = filled(STREAM[:, :4], 60, unroll=4)
    with pytest.raises(ValueError, match="finite and not negative"):
        buffer.update_priority([0, 1], [100.0, bad])
    np.testing.assert_allclose(shares(buffer), [0.5, 0.5], atol=0.01)


def test_an_update_to_a_window_since_overwritten_is_dropped():
    buffer = filled(STREAM[:, :30], 60, unroll=4)
    stale = buffer.sample(50)
    buffer.extend(STREAM[:, 30:100])
    buffer.update_tensordict_priority(stale.set("td_error", torch.full(stale.shape, 1e6)))
    np.testing.assert_allclose(shares(buffer), 1 / len(buffer), atol=0.01)
    with pytest.raises(IndexError, match="holds the windows"):
        buffer[stale["index"][:, 0]]


def test_step_errors_are_mixed_over_the_learning_steps_and_new_windows_get_the_maximum():
    buffer = filled(STREAM[:, :3], 60, burn_in=1, unroll=2, lookahead=1, alpha=1.0)
    errors = torch.tensor([[99.0, 2.0, -4.0, 99.0], [99.0, 1.0, 1.0, 99.0]])
    buffer.update_tensordict_priority(buffer[:].set("td_error", errors))
    assert buffer.extend(STREAM[:, 3:5]).tolist() == [2, 3]
    np.testing.assert_allclose(shares(buffer), np.array([3.9, 1, 3.9, 3.9]) / 12.7, atol=0.01)


def test_torchrls_private_hooks_still_carry_the_generator_and_the_transforms():
    draws = []
    for _ in range(2):
        buffer = filled(STREAM[:, :7], 400, unroll=4, generator=torch.Generator().manual_seed(3))
        buffer.append_transform(lambda batch: batch.set("seen", batch["time"]))
        buffer.append_transform(lambda steps: steps.set("time", -steps["time"]), invert=True)
        buffer.extend(STREAM[:, 7:].clone())
        draws.append(buffer.sample(30)["seen"])
    assert torch.equal(*draws) and draws[0].min() < 0
    assert buffer.prioritized_sampler is buffer.sampler
    assert buffer.write_count == 400


def test_stratified_draws_take_each_slot_within_one_or_two_of_its_share():
    table = PriorityTable(50, torch.device("cpu"))
    table.set(torch.arange(50), (torch.rand(50, dtype=torch.float64) - 0.4).relu())
    for _ in range(20):
        counts = table.draw(500, None, stratified=True).bincount(minlength=len(table.mass))
        assert (counts - 500 * table.mass / table.mass.sum()).abs().max() < 2
        assert counts[table.mass == 0].sum() == 0


def test_a_slot_that_is_listed_many_times_keeps_its_last_mass():
    table = PriorityTable(1000, torch.device("cpu"))
    torch.set_num_threads(2)
    table.set(torch.arange(100_000) % 1000, torch.arange(100_000, dtype=torch.float64))
    assert table.mass[:1000].tolist() == list(range(99_000, 100_000))
    assert table.row_sums.sum() == table.mass.sum()
