"""Logs as people keep them: tables, missing values, no actions, and any unit of time."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from torchrl.data import Categorical

from trl_explore.data import Trajectories
from trl_explore.modules import DecayRNN, GapRNN, LatentODE
from trl_explore.objectives import TimedModelLoss, timed_one_step, timed_open_loop
from trl_explore.runs import Fitting

CSV = """patient,when,drug,a,b
zoe,2020-01-03,low,3,
al,2020-01-01,high,10,6
zoe,2020-01-01,none,1,
al,2020-01-02,,20,
zoe,2020-01-07,,,2
"""
NAMES = {"time": "when", "observations": ["a", "b"], "action": "drug", "episode": "patient"}


def read(text=CSV, **options):
    return pd.read_csv(io.StringIO(text), **{"parse_dates": ["when"], **options})


@pytest.mark.parametrize(
    "table",
    [
        read(),
        read().convert_dtypes(),
        read().assign(when=lambda x: x["when"].dt.tz_localize("Asia/Tokyo")),
        read().assign(when=lambda x: x["when"] - x["when"].min()),
        read().astype({"patient": "category", "drug": "category"}).set_axis([9, 7, 5, 3, 1]),
        read().to_records(index=False),
        {name: column.to_numpy() for name, column in read().items()},
    ],
)
def test_a_table_is_sorted_grouped_and_filled_in(table):
    data = Trajectories.from_table(table, **NAMES)
    assert data.lengths.tolist() == [2, 1]
    assert data.steps["observation"].tolist() == [[1, 4], [3, 4], [10, 6]]  # 4 is b's mean.
    assert data.steps["next", "observation"].tolist() == [[3, 4], [3, 2], [20, 6]]
    assert data.steps["next", "observed"].int().tolist() == [[1, 0], [0, 1], [1, 0]]
    assert (data.steps["next", "elapsed"].flatten() / 86400).tolist() == [2, 4, 1]
    assert data.steps["action"].tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("table", "names", "message"),
    [
        (read(), {"time": "day"}, r"no column 'day': it has \['patient'"),
        (read(parse_dates=False), {}, "'when' must hold numbers.* parse_dates"),
        (read(CSV.replace(",10,", ",<5,")), {}, "'a' must hold numbers"),
        (read(CSV.replace(",10,", ",inf,")), {}, "row 1, .* 'a' is infinite"),
        (read(CSV.replace("high", "")), {}, "row 1, .* 'drug' is missing"),
        (read(CSV.replace("2020-01-02", "")), {}, "row 3, .* 'when' is missing"),
        (read(CSV.replace("al,", ",", 1)), {}, "row 1, .* 'patient' is missing"),
        (read().assign(b=np.nan), {}, "'b' has no values"),
        (read(), {"action": ["a", "b"]}, "row 0, .* 'b' is missing"),
        (read().assign(patient=range(5)), {}, "No episode has two rows"),
    ],
)
def test_a_bad_table_is_refused_by_row_and_column(table, names, message):
    with pytest.raises(ValueError, match=message):
        Trajectories.from_table(table, **NAMES | names)


def test_an_episode_of_one_row_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="1 episodes have only one row"):
        assert len(Trajectories.from_table(read(CSV + "bo,2021-01-01,,1,1\n"), **NAMES)) == 2


def test_masks_survive_saving_and_joining_and_a_bare_nan_is_still_refused(tmp_path):
    Trajectories.from_table(read(), **NAMES).save(tmp_path / "data.pt")
    whole = Trajectories.from_episodes([{"observations": [[0, 0], [1, 1]], "gaps": [1]}])
    joined = whole + Trajectories.load(tmp_path / "data.pt")
    assert joined.steps["observed"].int().tolist() == [[1, 1], [1, 0], [1, 0], [1, 1]]
    with pytest.raises(ValueError, match="Episode 0, step 0: the next observation is nan"):
        Trajectories.from_episodes([{"observations": [0, np.nan], "gaps": [1]}])


def test_what_stands_in_for_a_missing_value_changes_no_loss_or_error():
    data = Trajectories.from_table(read(), **NAMES)
    model, batch = GapRNN.from_steps(data.steps), data.pieces(2)
    other = batch.clone()
    other["next", "observation"][~batch["next", "observed"]] = 99
    other["observation"][0, 1, 1] = 99  # An episode's first observation is always read.
    for score in (timed_open_loop, timed_one_step):
        error, predictions = score(model, batch)
        squares = (predictions - batch["next", "observation"])[batch["next", "observed"]] ** 2
        assert_close(error, squares.mean())
        assert_close(score(model, other)[0], error)
    loss = TimedModelLoss(model)
    assert_close(loss(other)["loss_state"], loss(batch)["loss_state"])


def waves(unit):
    rng, logs = np.random.default_rng(0), []
    for _ in range(12):
        times = rng.uniform(0, 6) + rng.uniform(0, 1, 5).cumsum()
        logs.append({"observations": np.stack([np.sin(times), np.cos(times)], 1)})
        logs[-1]["times"] = times * unit
    return Trajectories.from_episodes(logs)


@pytest.mark.parametrize("kind", [LatentODE, GapRNN, DecayRNN])
@pytest.mark.parametrize("from_steps", [True, False])
def test_the_unit_of_time_does_not_matter(kind, from_steps):
    def errors(unit):
        torch.manual_seed(0)
        data, options = waves(unit), {"timer": "learned"}
        options |= {"solver": "fixed"} if kind is LatentODE else {}
        model = (
            kind.from_steps(data.steps, **options)
            if from_steps
            else kind(2, Categorical(1), gaps=(0.0, float(unit)), **options)
        )
        loss = TimedModelLoss(model)
        error = Fitting(loss, updates=5, length=4, lr=1e-2).fit(*data.split()[:2])
        return [error, loss(data.pieces(4))["loss_timer"].item()]

    assert errors(3600) == pytest.approx(errors(1), rel=1e-3) == errors(1e-4)


def test_weights_bring_their_unit_and_the_first_releases_have_a_unit_of_one():
    saved = GapRNN.from_steps(waves(60).steps, timer="learned").state_dict()
    model = GapRNN(2, Categorical(1), gaps=(0.0, 8.0), timer="learned")
    model.load_state_dict(saved)
    assert 20 < model.time_unit == model.timer.unit
    del saved["time_unit"]
    model.load_state_dict(saved)
    assert model.time_unit == model.timer.unit == 1


def test_a_unit_that_is_far_off_is_pointed_out():
    with pytest.warns(UserWarning, match="unit of time is 1"):
        Fitting(TimedModelLoss(GapRNN(2, Categorical(1))), updates=1).fit(*waves(3600).split()[:2])


def test_validating_more_often_leaves_training_alone():
    def weights(every):
        torch.manual_seed(0)
        model = LatentODE.from_steps((data := waves(1)).steps, solver="fixed")
        fitting = Fitting(TimedModelLoss(model), updates=4, length=4, validate_every=every)
        fitting.fit(*data.split()[:2])
        return model.decoder.weight

    assert weights(1).equal(weights(4))
