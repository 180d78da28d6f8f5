import base64
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from trl_explore.runs import RunError
from trl_explore.runs.folder import write_config
from trl_explore.runs.metrics import write_rows
from trl_explore.runs.report import estimate, load_runs, write_report
from trl_explore.runs.report.groups import by_task, read_runs
from trl_explore.runs.report.statistics import curve


def save(folder, score=0.0, version="0.2.0", **config):
    folder.mkdir(parents=True)
    write_config(folder, {"recipe": "toy", "total_frames": 20, "env": {"name": "maze"}, **config})
    rows = [{"frames": n, "seconds": n / 2, "episode_return": 1.0 * n} for n in (10, 20)]
    write_rows(folder / "metrics.csv", rows)
    if score is not None:
        summary = {"format_version": 1, "frames": 20, "eval_return_mean": score}
        summary["versions"] = {"trl_explore": version}
        (folder / "summary.json").write_text(json.dumps(summary))


def labels(*paths):
    tasks = by_task(read_runs(paths)[0])
    return {task.title: {group.label: len(group.runs) for group in task.groups} for task in tasks}


def test_the_iqm_drops_each_outer_quarter():
    middle, low, high = estimate([-100.0, 1, 2, 3, 4, 5, 6, 900])
    assert middle == 3.5 and low < middle < high


def test_the_interval_of_a_mean_is_about_two_standard_errors():
    values = np.random.default_rng(0).normal(size=400)
    _, low, high = estimate(values, "mean")
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)


def test_a_curve_never_moves_because_a_run_ended_or_began():
    long = [{"x": 0, "y": 0.0}, {"x": 2, "y": None}, {"x": 4, "y": 8.0}]
    short = [{"x": 0, "y": 2.0}, {"x": 1, "y": 6.0}]
    places, (middle, low, high) = curve([long, short, []], "x", "y")
    assert (places.tolist(), middle.tolist()) == ([0, 1, 4], [1, 4, 7])
    assert (low.tolist(), high.tolist()) == ([0, 2, 6], [2, 6, 8])
    assert curve([long, short], "x", "y", have_ended=False)[0].tolist() == [0, 1]
    late = [{"x": 3, "y": 0.0}, {"x": 4, "y": 0.0}]
    assert curve([long, late], "x", "y")[0].tolist() == [3, 4]


def test_runs_group_by_what_differs_and_tasks_stay_apart(tmp_path):
    for seed in range(2):
        for name, n in (("lwm", 1), ("none", 2)):
            moved = {f"key{i}": n for i in range(4)}
            save(
                tmp_path / f"{name}{seed}",
                seed=seed,
                bonus={"name": name},
                checkpoint_keep=seed,
                **moved,
            )
    save(tmp_path / "deep" / "pong", env={"name": "atari", "id": "Pong"})
    assert labels(tmp_path, tmp_path / "lwm0") == {
        "env=atari env.id=Pong": {"toy": 1},
        "env=maze": {"bonus=lwm": 2, "bonus=none": 2},
    }


def test_runs_are_pooled_only_if_the_same_code_made_them(tmp_path):
    for seed, script in enumerate(["3fa2c1", "3fa2c1", "77ab02"]):
        save(tmp_path / str(seed), seed=seed, code={"toy": script, "my.nets": "0c0c0c"})
    save(tmp_path / "without", seed=3)
    expected = {"toy (code 3fa2c1)": 2, "toy (code 77ab02)": 1, "toy": 1}
    assert labels(tmp_path) == {"env=maze": expected}
    assert {row["method"]: row["runs"] for row in load_runs(tmp_path).groups} == expected
    assert [row["runs"] for row in load_runs(tmp_path, ignore=["code"]).groups] == [4]


def test_a_label_shows_no_hash_where_the_settings_tell_the_groups_apart(tmp_path):
    save(tmp_path / "a", bonus={"name": "rnd"}, code={"toy": "3fa2c1"})
    save(tmp_path / "b", bonus={"name": "my:Bonus"}, code={"toy": "3fa2c1", "my": "0c0c0c"})
    assert labels(tmp_path) == {"env=maze": {"bonus=rnd": 1, "bonus=my:Bonus": 1}}


def test_the_packages_version_splits_groups_and_an_unfinished_run_joins_its_like(tmp_path):
    save(tmp_path / "a", version="0.2.0", seed=0, code={"toy": "3fa2c1"})
    save(tmp_path / "b", version="0.3.0", seed=0, code={"toy": "77ab02"})
    save(tmp_path / "c", None, seed=1, code={"toy": "77ab02"})
    assert labels(tmp_path) == {"env=maze": {"toy (version 0.2.0)": 1, "toy (version 0.3.0)": 2}}


@pytest.mark.parametrize(("script", "methods"), [("3fa2c1", 1), ("77ab02", 2)])
def test_a_method_is_pooled_across_tasks_only_if_its_code_is_the_same(tmp_path, script, methods):
    save(tmp_path / "a", env={"name": "maze"}, code={"toy": "3fa2c1"})
    save(tmp_path / "b", env={"name": "cave"}, code={"toy": script, "my.cave": "0c0c0c"})
    assert len(load_runs(tmp_path).methods) == methods


def test_an_ignored_key_splits_nothing_and_another_programs_config_hides_nothing(tmp_path):
    (tmp_path / "config.yaml").write_text("theme: dark")
    for seed in range(2):
        save(tmp_path / str(seed), seed=seed, init_from=f"pre/{seed}")
    assert "2 of 2 runs" in write_report([tmp_path], tmp_path / "report.html", ["init_from"])
    with pytest.raises(RunError, match="No run has the key init"):
        write_report([tmp_path], tmp_path / "report.html", ["init"])


def test_the_table_counts_finished_runs_alone(tmp_path):
    for seed, score in enumerate([1.0, 2.0, 4.0, 100.0, None]):
        save(tmp_path / str(seed), score, seed=seed)
    save(tmp_path / "extended", 50.0, seed=9)
    (tmp_path / "extended" / "summary.json").write_text('{"format_version": 1, "frames": 10}')
    with (tmp_path / "4" / "metrics.csv").open("a") as file:
        file.write("30,1.5e")
    said = write_report([tmp_path], tmp_path / "report.html")
    assert re.search(r"toy: IQM 3 \(1 to 100\), 4 of 6 runs finished", said)


def test_names_and_values_stay_text_in_a_page_that_needs_nothing_else(tmp_path):
    odd = '<script>alert("x")</script> {{7*7}} $\\a$ &lt; 実験'
    save(tmp_path / "<img src=x onerror=alert(1)>", note=odd)
    save(tmp_path / "plain", note="_plain")
    write_report([tmp_path], tmp_path / "report.html")
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed((tmp_path / "report.html").read_text("utf-8"))
    assert odd in "".join(text) and "<img src=x onerror=alert(1)>" in "".join(text)
    assert not {"script", "link"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    for source, across in zip(sources, ("frames", "seconds"), strict=True):
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        words = "".join(ElementTree.fromstring(svg).itertext())
        assert across in words and odd in words


def test_a_broken_run_in_a_sweep_is_named_and_left_out(tmp_path):
    save(tmp_path / "good")
    save(tmp_path / "newer")
    config = tmp_path / "newer/config.yaml"
    config.write_text(config.read_text().replace("format_version: 3", "format_version: 4"))
    write_report([tmp_path], tmp_path / "report.html")
    assert "has format_version 4" in (tmp_path / "report.html").read_text()
    with pytest.raises(RunError, match="has format_version 4"):
        write_report([tmp_path / "newer"], tmp_path / "report.html")
    with pytest.raises(RunError, match=r"must end in \.html"):
        write_report([tmp_path], tmp_path / "report.docx")
    with pytest.raises(RunError, match="a run's own file"):
        write_report([tmp_path], tmp_path / "good" / "metrics.csv")
