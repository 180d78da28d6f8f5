"""Scores across tasks, worked by hand, and the files that a report writes them to."""

import csv
import math
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import mannwhitneyu, trim_mean

from tests.runs.test_report import save
from trl_explore.runs import RunError
from trl_explore.runs.report import load_runs, write_report
from trl_explore.runs.report.statistics import (
    aggregate_iqm,
    performance_profile,
    probability_of_improvement,
)

# Normalised, they are: ours 1, 0.75 and 0.5, 1; plain 0, 0.25 and 0.5, 0.
SCORES = {
    "maze": {"ours": [8.0, 6.0], "plain": [0.0, 2.0]},
    "cave": {"ours": [-50.0, 0.0], "plain": [-50.0, -100.0]},
}
ODD = r"=SUM(A1) 50% $a_b^c$ & #1 {x} \input{secret} ~ <|> --"


@pytest.fixture
def study(tmp_path):
    for task, methods in SCORES.items():
        for method, scores in methods.items():
            for seed, score in enumerate(scores):
                keys = {"seed": seed, "env": {"name": task}, "bonus": {"name": method}}
                save(tmp_path / "study" / f"{task}_{method}_{seed}", score, **keys)
    return tmp_path / "study"


@pytest.mark.parametrize("runs", [1, 2, 3, 5, 8])
def test_with_equal_runs_the_statistics_are_scipys(runs):
    ours, theirs = np.random.default_rng(runs).integers(5, size=(2, 3, runs)).astype(float)
    assert aggregate_iqm(ours)[0] == pytest.approx(trim_mean(ours, 0.25, axis=None))
    wins = mannwhitneyu(ours, theirs, axis=1).statistic
    assert probability_of_improvement(ours, theirs)[0] == pytest.approx(wins.mean() / runs**2)
    assert performance_profile(ours, [2])[0, 0] == pytest.approx((ours > 2).mean())


def test_a_task_with_more_runs_counts_no_more():
    assert aggregate_iqm([[0.0] * 6, [1.0] * 2])[0] == 0.5
    assert performance_profile([[0.0] * 6, [1.0]], [0.5])[0, 0] == 0.5
    assert probability_of_improvement([[1.0] * 6, [0.0]], [[0.0], [1.0] * 2])[0] == 0.5


def test_runs_are_resampled_within_each_task_alone():
    assert aggregate_iqm([[0.0] * 3, [1.0] * 3]).tolist() == [0.5, 0.5, 0.5]
    # The first task's two draws sum to 0, 1 or 2, with chances of 1/4, 1/2 and 1/4.
    shares = performance_profile([[0.0, 1.0], [1.0, 1.0]], [0.5])
    assert shares[:, 0].tolist() == [0.75, 0.5, 1.0]
    with pytest.raises(ValueError, match="finite scores"):
        aggregate_iqm([[0.0, math.nan]])


def test_a_study_worked_by_hand(study):
    loaded = load_runs(study)
    assert loaded.ranges == {"cave": (-100, 0), "maze": (0, 8)}
    overall = {row["method"]: row["iqm"] for row in loaded.across_tasks}
    assert overall == {"bonus=ours": 0.875, "bonus=plain": 0.125}
    # Ours wins all four pairs in the maze. In the cave it wins three, and ties one.
    assert [row["probability"] for row in loaded.improvements] == [0.9375, 0.0625]
    at_half = [row["share"] for row in loaded.profiles if row["threshold"] == 0.5]
    assert at_half == [0.75, 0]
    assert (len(loaded.runs), len(loaded.metrics), loaded.left_out) == (8, 16, [])
    stated = load_runs(study, ranges={"maze": (0, 16), "cave": (-100, 100)})
    assert stated.across_tasks[0]["iqm"] == 0.4375
    with pytest.raises(RunError, match="the runs have cave, maze"):
        load_runs(study, ranges={"mace": (0, 1)})
    with pytest.raises(RunError, match="choose from eval_return_mean"):
        load_runs(study, score="eval_success")


def test_a_method_that_lacks_a_task_is_named_and_not_compared(study):
    save(study / "extra", 4.0, env={"name": "maze"}, bonus={"name": "late"})
    assert len(load_runs(study).across_tasks) == 2
    assert "bonus=late: it lacks a score" in write_report([study], study / "report.html")


def test_damaged_runs_and_nan_scores_are_named_in_every_format(study, tmp_path):
    keys = {"env": {"name": "maze"}, "bonus": {"name": "ours"}}
    save(study / "diverged", math.nan, seed=2, **keys)
    save(study / "torn", seed=3, **keys)
    (study / "torn" / "config.yaml").write_text("format_version: 1\nenv: {name")
    save(study / "emptied", seed=4, **keys)
    (study / "emptied" / "config.yaml").write_text("")
    (study / "emptied" / "checkpoints").mkdir()
    files = [tmp_path / f"out.{kind}" for kind in ("html", "csv", "tex", "svg")]
    assert "IQM 0.875" in write_report([study], files)
    for file in files:
        assert all(name in file.read_text("utf-8") for name in ("diverged", "torn", "emptied"))


def test_the_csv_holds_the_numbers_that_python_gets_and_no_formula(study, tmp_path):
    save(study / "odd", -1.0, env={"name": ODD}, bonus={"name": "ours"})
    write_report([study], tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["table"] == "groups"]
    assert [float(x["iqm"]) for x in rows] == [x["iqm"] for x in load_runs(study).groups]
    assert (rows[-1]["task"], rows[-1]["iqm"]) == (f"'{ODD}", "-1.0")


def test_names_stay_text_in_a_figure_and_in_latex(study, tmp_path):
    save(study / "odd", 1e-7, env={"name": ODD[:28]}, bonus={"name": ODD})
    write_report([study], [tmp_path / f"out.{kind}" for kind in ("svg", "pdf", "tex")])
    assert ODD[:28] in "".join(ElementTree.parse(tmp_path / "out.svg").getroot().itertext())
    assert (tmp_path / "out.pdf").read_bytes().startswith(b"%PDF")
    table = (tmp_path / "out.tex").read_text()
    assert r"50\% \$a\_b\textasciicircum{}c\$ \& \#1 \{x\} \textbackslash{}input" in table
    assert r"$1\times10^{-7}$" in table and r"$7$ {\scriptsize($6$, $8$)}" in table
    if shutil.which("pdflatex"):
        preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        (tmp_path / "paper.tex").write_text(preamble + r"\input{out}\end{document}")
        command = ["pdflatex", "-halt-on-error", "paper"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=100)


def test_a_figure_of_a_column_that_no_run_has_is_refused_before_anything_is_written(study):
    with pytest.raises(RunError, match="one of frames, seconds, episode_return"):
        write_report([study], [study / "a.csv", study / "a.pdf"], curve="coverage")
    assert not (study / "a.csv").exists()


@pytest.mark.parametrize("suffix", [".html", ".csv", ".tex", ".svg"])
def test_a_run_that_diverged_is_named_and_counted_beside_its_groups_score(study, suffix):
    (study / "maze_ours_1/summary.json").unlink()
    said = write_report([study], file := study / f"report{suffix}")
    text = file.read_text("utf-8-sig")
    beside = {
        ".html": "+ 1 unfinished",
        ".csv": "groups,maze,bonus=ours,,,,1,1,,8.0",
        ".tex": r"$8$ {\scriptsize(1 of 2 runs)}",
        ".svg": "bonus=ours (3 of 4 runs)",
    }
    assert "maze_ours_1: it is unfinished" in " ".join(text.split()) and beside[suffix] in text
    assert "1 of 2 runs finished" in said and "3 of 4 runs" in said


def test_a_repeated_seed_is_no_new_evidence(study, capsys):
    before = load_runs(study).groups
    shutil.copytree(study / "maze_ours_0", study / "rerun")
    shutil.copytree(study / "maze_ours_1", study / "a failed try")
    (study / "a failed try/summary.json").unlink()
    after = load_runs(study)
    assert sorted(map(str, after.groups)) == sorted(map(str, before))
    assert after.left_out == [
        f"{study / 'rerun'}: it repeats seed 0 of {study / 'maze_ours_0'}.",
        f"{study / 'a failed try'}: it repeats seed 1 of {study / 'maze_ours_1'}.",
    ]
    assert "repeats seed 0" in capsys.readouterr().err
