"""Logs as people keep them: tables, missing values, no actions, and any unit of time."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from torchrl.data import Categorical

from trl_explore.data import Trajectories
from trl_explore.modules import DecayRNN, EmpiricalTimer, GapRNN, LatentODE
from trl_explore.objectives import TimedModelLoss, timed_one_step, timed_open_loop
from trl_explore.runs import Fitting, RunError, load_model, save_model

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
        (read().assign(drug=["low", 1, "low", 2, 3]), {}, "'drug' mixes text and numbers"),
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


def given(drugs):
    table = {"day": range(len(drugs)), "a": 1.0, "drug": drugs}
    return Trajectories.from_table(table, time="day", observations=["a"], action="drug")


@pytest.mark.parametrize(
    ("drugs", "numbers"),
    [
        (["no", "yes", "discharge"], [1, 2]),
        (pd.Categorical(["low", "none", "low"], ["none", "low", "high"]), [1, 2]),
        ([0, 2, 3, 0], [0, 2, 3]),
        ([3, 1, np.nan], [3, 1]),
        ([500, 100, 500], [1, 0]),
        ([True, False, True], [1, 0]),
    ],
)
def test_labels_are_numbered_in_sorted_order_and_indices_keep_their_values(drugs, numbers):
    assert given(drugs).steps["action"].tolist() == numbers


def test_a_label_keeps_its_number_when_tables_are_joined_saved_and_split(tmp_path):
    (given(["low", "none", "low"]) + given(["none", "high", "none"])).save(tmp_path / "data.pt")
    data = Trajectories.load(tmp_path / "data.pt") + given(["high", "high"])
    assert data.labels == ("low", "none", "high")
    assert data.steps["action"].tolist() == [0, 1, 1, 2, 2]
    assert [part.labels for part in data.split()] == [data.labels] * 3
    assert (given([500, 100, 500]) + given([100, 100])).steps["action"].tolist() == [1, 0, 0]


@pytest.mark.parametrize("action", ["drug", ["dose"]])
def test_a_saved_model_predicts_a_patient_alone_as_it_did_in_a_batch(tmp_path, action):
    table = read(CSV.replace(",,,2", ",,,")).assign(dose=[20, 50, 10, 0, 0])
    zoe = table[table["patient"] == "zoe"]  # She never has "high", and "b" is never measured.
    everyone, alone = (
        Trajectories.from_table(x, **NAMES | {"action": action}) for x in (table, zoe)
    )
    model = LatentODE.from_steps(everyone.steps, predict="change", solver="fixed", steps=2)
    save_model(model, tmp_path / "model.pt")
    loaded = load_model(tmp_path / "model.pt")
    assert (loaded.timer.low, loaded.timer.high) == (86400, 4 * 86400)
    for score in (timed_open_loop, timed_one_step):
        assert score(model, everyone.pieces(2))[0] == score(loaded, everyone.pieces(2))[0]
        assert_close(score(loaded, alone.pieces(2))[1][0], score(model, everyone.pieces(2))[1][0])
    with pytest.raises(ValueError, match="Entry 1 of the observation is always missing"):
        LatentODE.from_steps(alone.steps)


def test_a_model_keeps_the_labels_of_its_first_fit_and_refuses_others():
    fitting = Fitting(TimedModelLoss(model := GapRNN(1, Categorical(2))), updates=1, length=2)
    fitting.begin(given(["no", "yes", "no"]), given(["yes", "yes"]))
    assert model.labels == ("no", "yes") and fitting._validation["action"][0, 0] == 1
    assert timed_open_loop(model, given(["yes", "discharge"]).pieces(2))[0].isfinite()
    with pytest.raises(ValueError, match=r"'Yes' is none of the model's, which are \['no', 'yes'"):
        timed_open_loop(model, given(["Yes", "no"]).pieces(2))


def test_a_dose_beyond_the_models_range_is_pointed_out():
    small, large = (
        Trajectories.from_episodes([{"observations": [0, 1, 2], "gaps": [1, 1], "actions": x}])
        for x in ([[1.0], [2.0]], [[1.0], [5.0]])
    )
    with pytest.warns(UserWarning, match=r"\[5.0\] is beyond the model's range, \[1.0\] to \[2"):
        timed_open_loop(GapRNN.from_steps(small.steps), large.pieces(3))


def test_a_file_needs_its_own_timer_again_and_can_hold_no_code(tmp_path):
    timer = EmpiricalTimer().fit_to(torch.tensor([2.5]))
    save_model(GapRNN(1, Categorical(2), timer=timer), path := tmp_path / "model.pt")
    assert load_model(path, timer=EmpiricalTimer()).timer.quantiles.unique() == 2.5
    with pytest.raises(RunError, match="pass timer= again"):
        load_model(path)
    torch.save(torch.load(path) | {"labels": timer}, path)
    with pytest.raises(RunError, match="cannot be read"):
        load_model(path, timer=timer)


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
        options = {"length": 4, "validate_every": every, "patience": None}
        fitting = Fitting(TimedModelLoss(model), updates=4, **options)
        fitting.fit(*data.split()[:2])
        return model.decoder.weight

    assert weights(1).equal(weights(4))
