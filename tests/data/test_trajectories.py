import pytest
import torch

from trl_explore.data import Trajectories
from trl_explore.envs import GymVectorEnv


def episode(steps=3, **changes):
    seen = [[float(t), 0.0] for t in range(steps + 1)]
    return {"observations": seen, "actions": [1] * steps, "gaps": [2] * steps} | changes


def without_gaps(**changes):
    return {name: x for name, x in episode(**changes).items() if name != "gaps"}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (episode(gaps=[1, -1, 1]), "step 1: the gap is -1.0"),
        (episode(gaps=[1, 1, float("nan")]), "step 2: the gap is nan"),
        (without_gaps(times=[0, 5, 4, 6]), "step 1: the times are out of order, going from 5 to 4"),
        (without_gaps(times=[0, 1, 2]), "step 3: 3 actions need 4 times, but there are 3"),
        (episode(observations=[[0, 0], [1, 1], [2], [3, 3]]), r"step 2: .* one shape.* \[2\]"),
        (episode(observations=[[0, 0]] * 3), "step 3: 3 actions need 4 observations"),
        (episode(observations=[[0, 0, 0]] * 4), r"step 0: the observation has shape \[3\].*\[2\]"),
        (episode(actions=[0, None, 1]), "step 1: the actions must be numbers"),
        (episode(observations=[[0, 0], [1, float("inf")]] * 2), "step 1: the observation is"),
    ],
)
def test_bad_data_is_refused_with_its_episode_and_step(bad, message):
    with pytest.raises(ValueError, match=f"Episode 1, {message}"):
        Trajectories.from_episodes([episode(5), bad])


def test_a_zero_gap_is_fine_and_clock_times_keep_their_precision():
    times = [1.7e9, 1.7e9, 1.7e9 + 0.25, 1.7e9 + 1]
    data = Trajectories.from_episodes([without_gaps(times=times)])
    assert data.steps["next", "elapsed"].flatten().tolist() == [0, 0.25, 0.75]


def test_pieces_hold_every_step_once_and_no_episode_is_in_two_sets():
    lengths = [1, 7, 3, 4, 9, 2, 6]
    logs = [episode(n, observations=[[e, t] for t in range(n + 1)]) for e, n in enumerate(lengths)]
    found = []
    for part in Trajectories.from_episodes(logs).split(4):
        pieces = part.pieces(3)
        valid, seen = pieces["collector", "mask"], pieces["observation"].long()
        assert (seen[..., 0] == seen[:, :1, 0])[valid].all() and not seen[~valid].any()
        found.append(seen[valid].tolist())
    numbers = ([0, 3, 4], [1, 5], [2, 6])
    assert found == [[[e, t] for e in own for t in range(lengths[e])] for own in numbers]


def test_a_split_by_time_holds_out_the_end_of_each_series():
    data = Trajectories.from_episodes([episode(10), episode(2)])
    train, validation, test = data.split(5, by="time")
    assert train.lengths.tolist() == [6, 2]
    assert validation.steps["observation"][:, 0].tolist() == [6, 7]
    assert test.steps["observation"][:, 0].tolist() == [8, 9]
    with pytest.raises(ValueError, match="by='time'"):
        data.split()


def test_a_rollout_is_cut_at_episode_ends_and_its_episodes_keep_their_numbers_as_it_grows():
    rollout = GymVectorEnv.from_id("CartPole-v1", 3, timed=True).rollout(
        90, break_when_any_done=False
    )
    early, late = (Trajectories.from_rollout(rollout[:, :n]) for n in (50, 90))
    assert late.first_observations()[: len(early)].equal(early.first_observations())
    assert late.lengths.sum() == 270 and len(late) == 3 + rollout["next", "done"][:, :-1].sum()
    pieces = late.pieces(90)
    inside = pieces["collector", "mask"][:, 1:]
    assert pieces["observation"][:, 1:][inside].equal(pieces["next", "observation"][:, :-1][inside])
    with pytest.raises(KeyError, match="elapsed"):
        Trajectories.from_rollout(GymVectorEnv.from_id("CartPole-v1").rollout(3))


def test_they_are_saved_and_loaded_whole(tmp_path):
    data = Trajectories.from_episodes([episode(2), episode(5)])
    data.save(tmp_path / "data.pt")
    loaded = Trajectories.load(tmp_path / "data.pt")
    assert (loaded.steps == data.steps).all() and loaded.lengths.tolist() == [2, 5]
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(ValueError, match=r"not a file that Trajectories\.save wrote"):
        Trajectories.load(tmp_path / "other.pt")


def test_a_failed_save_leaves_the_file_that_was_there(tmp_path, monkeypatch):
    data = Trajectories.from_episodes([{"times": [0.0, 1.0], "observations": [1.0, 2.0]}])
    data.save(path := tmp_path / "data.pt")

    def fill_the_disk(saved, file):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        data.save(str(path))
    assert list(tmp_path.iterdir()) == [path] and len(Trajectories.load(path)) == 1
