import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, ListStorage, ReplayBuffer, TensorDictReplayBuffer

from trl_explore.data import CuriousSampler, SequenceReplayBuffer
from trl_explore.envs import Labyrinth


@pytest.mark.parametrize(
    ("mode", "priorities"),
    [
        ("curious", [20, 8 / 2 + 2, 8 / 4 + 3]),
        ("count", [20, 8 / 2 + 1, 8 / 4 + 1]),
        ("adversarial", [20, 2, 3]),
        ("td", [20, 2, 3]),
        ("uniform", [1, 1, 1]),
    ],
)
@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_draws_follow_each_modes_priority_and_a_repeated_step_counts_twice(
    mode, priorities, storage
):
    sampler = CuriousSampler(
        mode, count_weight=8, count_decay=0.5, loss_exponent=0.5, loss_eps=1, unseen=20
    )
    buffer = ReplayBuffer(storage=storage(10), sampler=sampler)
    buffer.extend(torch.arange(3))
    buffer.update_priority(torch.tensor([2, 1, 2]), torch.tensor([6.0, 3, 10]))
    expected = torch.tensor(priorities) / sum(priorities)
    assert_close(buffer.sample(20_000).bincount() / 20_000, expected, atol=0.012, rtol=0)


def steps(first, count, envs=3):
    tags = 10 * torch.arange(first, first + count) + torch.arange(envs).unsqueeze(1)
    return TensorDict({"tag": tags}, [envs, count])


def parallel_buffer():
    return TensorDictReplayBuffer(storage=LazyTensorStorage(12, ndim=2), sampler=CuriousSampler())


def test_counts_of_parallel_envs_stay_apart_clear_on_overwrite_and_survive_saving(tmp_path):
    buffer, visits = parallel_buffer(), {}
    for time in range(0, 14, 2):
        buffer.extend(steps(time, 2))
        batch = buffer.sample(9)
        buffer.update_priority(batch["index"], batch["tag"].float())
        for tag in batch["tag"].tolist():
            visits[tag] = visits.get(tag, 0) + 1
        tags = buffer.storage[:]["tag"].flatten().tolist()
        assert buffer.sampler.visits[: len(tags)].tolist() == [visits.get(tag, 0) for tag in tags]
        assert buffer.sampler.losses[: len(tags)].tolist() == [
            tag * (tag in visits) for tag in tags
        ]

    buffer.dumps(tmp_path)
    loaded = parallel_buffer()
    loaded.loads(tmp_path)
    drawn = [(torch.manual_seed(0), x.sample(50)["tag"])[1] for x in (buffer, loaded)]
    assert drawn[0].equal(drawn[1]) and loaded.sampler.visits.equal(buffer.sampler.visits)


@pytest.mark.parametrize(
    ("index", "loss", "error"),
    [(1, torch.nan, ValueError), (1, -1.0, ValueError), (5, 1.0, IndexError)],
)
def test_a_bad_update_changes_nothing(index, loss, error):
    buffer = ReplayBuffer(storage=LazyTensorStorage(10), sampler=CuriousSampler())
    buffer.extend(torch.arange(3))
    with pytest.raises(error, match="No priority was changed"):
        buffer.update_priority(torch.tensor([0, index]), torch.tensor([1.0, loss]))
    assert not buffer.sampler.visits.any()


def test_every_trained_step_of_every_window_is_counted_through_several_wraps():
    sampler, visits = CuriousSampler(), {}
    buffer = SequenceReplayBuffer(36, burn_in=3, unroll=1, sampler=sampler, step_keys=["tag"])
    rollout = Labyrinth(num_envs=3).rollout(40, break_when_any_done=False).update(steps(0, 40))
    for chunk in rollout.split(2, dim=1):
        buffer.extend(chunk)
        batch = buffer.sample(5)
        is_trained = batch["collector", "mask"] & (torch.rand(5, 4) < 0.8)
        buffer.visit_steps(batch, batch["tag"].float(), is_trained)
        for tag in batch["tag"][is_trained].tolist():
            visits[tag] = visits.get(tag, 0) + 1
        last_tags, slots = buffer[:]["tag"][:, -1].tolist(), buffer.indices() % 36
        assert sampler.visits[slots].tolist() == [visits.get(tag, 0) for tag in last_tags]
        assert sampler.losses[slots].tolist() == [tag * (tag in visits) for tag in last_tags]
        assert torch.isin(buffer.sample(200)["index"], buffer.indices()).all()


def test_steps_that_were_stored_before_it_came_are_drawn_too():
    buffer = ReplayBuffer(storage=LazyTensorStorage(10))
    buffer.extend(torch.arange(3))
    buffer.set_sampler(CuriousSampler())
    buffer.extend(torch.tensor([3]))
    assert set(buffer.sample(200).tolist()) == {0, 1, 2, 3}
