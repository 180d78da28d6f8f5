"""The manual: its links, its tables, and every block of code or commands, run in order."""

import functools
import itertools
import re
import shlex
import sys
from pathlib import Path

import pytest

from benchmarks import hard_tasks, records, speed, tables
from benchmarks.learning import EXPERIMENTS, method_key
from tests.recipes.driving import skip_plots
from trl_explore.recipes.cli import main
from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.recipes.cli.launch import load_config
from trl_explore.transforms.bonuses import BONUSES

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
SLOW = ["docs/compiling.md", "docs/scaling.md"]  # Inductor, and Ray and Slurm.
# CI itself runs these.
SETUP = ["make install", "make test", "source .venv/bin/activate"]
# Stand-ins that one machine can run in seconds.
SMALLER = {
    r"^make run": "trl-explore r2d2_curiosity",
    r"total_frames=\S+": "",
    r"eval.every=\S+": "eval.every=200",
    r"(seed=\d),\S+": r"\1",
    r",rnd,none": ",none",
    r"launcher=slurm": "launcher=submitit_local",
    r"(--config-name search)": r"\1 hydra.sweeper.n_trials=2 hydra.sweeper.n_jobs=1",
}


def blocks_of(page):
    pattern = r"^(<!-- recorded -->\n)?```(\w*)\n(.*?)^```$"
    return re.findall(pattern, (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def commands_in(block):
    return [
        x for line in block.replace("\\\n", "").splitlines() if (x := line.split(" #")[0].strip())
    ]


def run_small(command, monkeypatch):
    for pattern, replacement in SMALLER.items():
        command = re.sub(pattern, replacement, command)
    program, name, *words = shlex.split(command)
    assert program == "trl-explore", command
    if name in RECIPES and "resume=" not in command:
        words.append("preset=smoke")
        if "--config-name" in words:  # A file's values would win over the preset's.
            words.append(f"total_frames={load_config(name, ['preset=smoke']).total_frames}")
        if "-m" in words and "launcher=" not in command:
            words.append("hydra/launcher=basic")
    monkeypatch.setattr(sys, "argv", [program, name, *words])
    main()


# `test_install.py` follows the guide to a user's own recipe.
RUNNABLE = [page for page in PAGES if blocks_of(page) and page != "docs/own_recipe.md"]


@pytest.mark.parametrize("page", RUNNABLE)
@pytest.mark.slow_except(page=[page for page in RUNNABLE if page not in SLOW])
def test_a_pages_code_and_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    skip_plots(monkeypatch)
    names = {}
    for _, language, block in blocks_of(page):
        assert language in ("python", "sh", "yaml", "text"), block
        if saved := re.match(r"# (\S+\.(py|yaml))\n", block):
            (file := tmp_path / saved[1]).parent.mkdir(exist_ok=True)
            file.write_text(block)
            monkeypatch.delitem(sys.modules, file.stem, raising=False)
        elif language == "python":
            exec(block, names)
        elif language == "sh":
            for command in commands_in(block):
                if command not in SETUP:
                    run_small(command, monkeypatch)


@functools.cache
def recorded_runs():
    """Each result file's recipe and overrides."""
    found = []
    for file in (records.RESULTS / "learning").glob("*.json"):
        for name, command in EXPERIMENTS.items():
            recipe, *overrides = command.split()
            if match := re.fullmatch(rf"{name}(?:_(\w+))?_seed\d+", file.stem):
                method = [f"{method_key(name)}={match[1]}"] * bool(match[1])
                if records.load(f"learning/{file.stem}")["overrides"] == overrides + method:
                    found.append([recipe, *overrides, *method])
    for name, task in hard_tasks.TASKS.items():
        if any((records.RESULTS / "hard_tasks").glob(f"{name}_{hard_tasks.DEFAULT}_seed*")):
            task_id = [f"env.id=MiniGrid-{task.title}"] * (name != "doorkey")
            found.append(["ppo_bonus", *task_id, *task.overrides])
    # Of two values for one key, the later wins.
    return [sorted({x.partition("=")[0]: x for x in words}.values()) for words in found]


@pytest.mark.parametrize("page", [x for x in PAGES if any(y[0] for y in blocks_of(x))])
def test_each_command_that_is_shown_to_learn_has_a_result_file(page):
    for command in (
        x for marked, _, block in blocks_of(page) if marked for x in commands_in(block)
    ):
        words = shlex.split(command.replace("mine:", "examples.rebuild:"))[1:]
        words = [x.partition("=") for x in words if not x.startswith(("-m", "out=", "seed="))]
        choices = [[key + equals + x for x in values.split(",")] for key, equals, values in words]
        for run in itertools.product(*choices):
            assert sorted(run) in recorded_runs(), command


def test_the_tutorials_bonus_is_the_one_whose_result_is_recorded():
    def body(code):
        return re.findall(r"^ {8}.*", code, re.MULTILINE)

    (block,) = (x for _, _, x in blocks_of("docs/tutorial.md") if x.startswith("# mine.py"))
    assert body(block) == body((ROOT / "examples" / "rebuild.py").read_text())


def test_every_bonus_has_an_entry_and_the_readme_counts_them():
    entries = re.findall(
        r"^`bonus=(\w+)`, or `(\w+)`", (ROOT / "docs/methods.md").read_text(), re.M
    )
    assert dict(entries) == {name: kind.__name__ for name, kind in BONUSES.items()}
    assert f"provides {len(BONUSES)} bonuses" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_manuals_tables_are_those_of_the_result_files(page):
    assert "<!-- table:" in page.read_text() == tables.filled(page)


def test_the_speed_benchmark_prints_each_recorded_table_with_its_method(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["speed.py", "--recorded", "--device", "cpu"])
    monkeypatch.setattr(speed, "keep_freed_memory", lambda: None)
    speed.main()
    printed = capsys.readouterr().out
    assert "pendulum: One turn is 64 frames" in printed and "| RLtools |" in printed
    assert ": None" not in printed


@pytest.mark.slow
def test_the_minigrid_benchmark_takes_a_users_bonus_and_keeps_finished_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(records, "RESULTS", tmp_path / "results")
    extra, saved = ["preset=smoke", "total_frames=96"], []
    for _ in range(2):
        hard_tasks.run("multiroom", "examples.rebuild:Rebuild", 0, extra, tmp_path / "runs")
        saved += [file.read_text() for file in (tmp_path / "results").rglob("*.json")]
    assert len(saved) == 2 and saved[0] == saved[1] and '"package_return"' in saved[0]
