"""Coverage, the env's info and the bonus warnings, against plain references."""

import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Bounded, Categorical, Composite, Unbounded

from trl_explore.envs import EnvError, Labyrinth
from trl_explore.runs import SettingError
from trl_explore.runs.measures.base import Report
from trl_explore.runs.measures.bonus_watch import BonusWatch
from trl_explore.runs.measures.coverage import Binning, Coverage
from trl_explore.runs.measures.info import STATISTICS, InfoTally
from trl_explore.transforms import ICMReward

SPEC = Composite(
    place=Bounded(torch.tensor([-1.0, 0.0]), torch.tensor([1.0, 8.0])),
    speed=Unbounded(1),
    key=Categorical(3),
)


def steps(observation, done, bonus=None):
    after = {"observation": observation, "done": done.unsqueeze(-1)}
    after |= {"reward": torch.zeros(*done.shape, 1)}
    after |= {} if bonus is None else {"intrinsic_reward": bonus.unsqueeze(-1)}
    return TensorDict({"next": after}, done.shape)


def test_cells_are_as_stated_and_a_value_on_a_bound_is_in_the_last():
    binning = Binning.of(["place", "key"], SPEC, 4, None)
    assert str(binning) == "place, key in cells of 0.5 x 2 x 1, of which there are 48"
    values = np.array([[-1, 0, 0], [-0.01, 1.99, 1], [0, 2, 2], [1, 8, 2], [-5, 99, 0]])
    assert binning.cells(values).tolist() == [[0, 0, 0], [1, 0, 1], [2, 1, 2], [3, 3, 2], [0, 3, 0]]
    open_ended = Binning.of(["speed", "place.1"], SPEC, 4, [0.5, 3])
    assert open_ended.cells(np.array([[-0.1, 7.0], [40, 0]])).tolist() == [[-1, 2], [80, 0]]
    assert open_ended.reachable is None


@pytest.mark.parametrize(
    ("keys", "width", "message"),
    [
        (["speed"], None, "no bounds.*coverage.width"),
        (["plaec"], None, r"entries are key \[\], place \[2\]"),
        (["place.2"], None, "has place.2"),
        (["place"], [1, 2], "one for each key"),
    ],
)
def test_a_binning_that_cannot_be_made_is_refused(keys, width, message):
    with pytest.raises(SettingError, match=message):
        Binning.of(keys, SPEC, 4, width)


@pytest.mark.parametrize("dimensions", [1, 2, 5])
@pytest.mark.parametrize("seed", range(3))
def test_coverage_counts_what_sets_do_however_the_steps_are_cut_or_saved(dimensions, seed):
    torch.manual_seed(seed)
    seen, done = 2 * torch.randn(3, 60, dimensions), torch.rand(3, 60) < 0.15
    binning = Binning.of(["observation"], Unbounded(dimensions), 16, 1.5)
    coverage, start = Coverage(binning), 0
    for end in (1, 7, 8, 30, 60):
        coverage.add(steps(seen[:, start:end], done[:, start:end]), {}, 3 * end)
        if end in (7, 30):
            state, coverage = coverage.state_dict(), Coverage(binning)
            coverage.load_state_dict(state)
        start = end
    everywhere, counts = set(), []
    for row, ends in zip(seen.tolist(), done.tolist(), strict=True):
        episode = set()
        for values, is_over in zip(row, ends, strict=True):
            episode.add(cell := tuple(math.floor(x / 1.5) for x in values))
            everywhere.add(cell)
            if is_over:
                counts, episode = [*counts, len(episode)], set()
    expected = {"cells_visited": len(everywhere), "episode_cells": np.mean(counts)}
    assert coverage.columns(Report({})) == pytest.approx(expected)
    assert coverage.columns(Report({}))["episode_cells"] is None


def test_the_maps_hold_each_cells_visits_and_favour_its_recent_bonus():
    coverage = Coverage(Binning.of(["observation"], Unbounded(2), 16, 1.0))
    seen, done = torch.tensor([[[-0.5, 2.5], [3.0, -4.0]]]), torch.zeros(1, 2, dtype=torch.bool)
    coverage.add(steps(seen, done, torch.tensor([[17.0, 5.0]])), {}, 1)
    coverage.add(steps(seen[:, :1], done[:, :1], torch.zeros(1, 1)), {}, 2)
    cells, visits, bonus = coverage.maps()
    assert (cells.T.tolist(), visits.tolist()) == ([[-1, 2], [3, -4]], [2, 1])
    assert bonus.tolist() == [1.0, 5.0]  # The weights are 1 and 16.


@pytest.mark.parametrize("statistic", STATISTICS)
def test_an_info_key_is_folded_over_each_episode_across_rollouts(statistic):
    torch.manual_seed(0)
    values, done = torch.randn(2, 40).double(), torch.rand(2, 40) < 0.2
    values[torch.rand(2, 40) < 0.4] = torch.nan  # Those steps do not mention it.
    tally, found = InfoTally({"speed": statistic}), []
    for part in torch.arange(40).split(7):
        found += tally.add({"speed": values[:, part, None]}, done[:, part])["info_speed"]
    fold = {"last": lambda x: x[-1], "sum": sum, "mean": np.mean, "max": max, "min": min}[statistic]
    episodes = [
        x[~x.isnan()].tolist()
        for row, ends in zip(values, done, strict=True)
        for x in row.tensor_split(ends.nonzero()[:, 0] + 1)[:-1]
    ]
    assert sorted(found) == pytest.approx(sorted(fold(x) for x in episodes if x))


def test_an_episode_that_never_mentions_success_has_failed():
    tally, over = InfoTally(), torch.tensor([[True], [True]])
    assert tally.add({}, over) == {}
    said = {"is_success": torch.tensor([[[1.0]], [[torch.nan]]])}
    assert tally.add(said, over) == {"success": [0, 0, 1, 0]}
    with pytest.raises(EnvError, match="has 2 numbers"):
        tally.add({"success": torch.ones(2, 1, 2)}, over)


@pytest.fixture
def watched():
    torch.manual_seed(0)
    bonus = ICMReward.from_env(env := Labyrinth(8))
    rollout, watch = env.rollout(16), BonusWatch(nn.ModuleDict({"bonus": bonus}))

    def report(times, given, *, mean=0.0, largest_return=1.0, episode_return=0.0):
        rollout["next", "intrinsic_reward"] = given.expand(*rollout.shape, 1)
        row = {"updates": 1, "episode_return": episode_return, "episode_length": 50}
        for _ in range(times):
            watch.add(rollout, {}, 0)
            watch.columns(Report(row | {"bonus_scaled": mean}, largest_return=largest_return))
        return watch.warnings

    varied = torch.rand(*rollout.shape, 1)
    assert report(5, varied) == []
    return report, varied, bonus


def test_a_vanished_bonus_is_told_once_and_a_dip_never(watched, capsys):
    report, varied, _ = watched
    assert report(2, varied * 1e-4) == report(1, varied) == report(2, varied * 1e-4) == []
    (warning,) = report(9, varied * 1e-4)
    assert "has vanished" in warning and "bonus.lr" in warning
    assert capsys.readouterr().err.count("Warning") == 1


def test_a_constant_bonus_is_told(watched):
    (warning,) = watched[0](3, torch.ones(()))
    assert "the same on every step" in warning


def test_a_collapsed_embedding_is_told_in_place_of_its_symptom(watched):
    report, varied, bonus = watched
    with torch.no_grad():
        for weight in bonus.encoder.parameters():
            weight *= 1e-3
    (warning,) = report(3, varied * 1e-4)
    assert "embedding has collapsed" in warning and "bonus.lr" in warning


def test_a_bonus_outweighs_only_a_reward_that_was_found_and_is_not_rising(watched):
    report, varied, _ = watched
    assert report(4, varied, mean=0.1, largest_return=0.0) == []
    assert report(4, varied, mean=0.019) == []
    for rising in (0.1, 0.2, 0.3, 0.4):
        assert report(1, varied, mean=0.1, episode_return=rising) == []
    (warning,) = report(3, varied, mean=0.1)
    assert "sums to 5 over an episode" in warning and "bonus.scale" in warning
