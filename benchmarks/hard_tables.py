"""The tables of `docs/results.md` on MiniGrid, from the results of `hard_tasks.py`."""

from benchmarks import records
from benchmarks.hard_tasks import COMPARED, DEFAULT, TASKS
from benchmarks.learning_tables import Result
from benchmarks.records import markdown


def _all_runs() -> list[Result]:
    files = sorted((records.RESULTS / "hard_tasks").glob("*.json"))
    return [records.load(f"hard_tasks/{file.stem}") for file in files]


def hard_runs(task: str, bonus: str) -> list[Result]:
    return [x for x in _all_runs() if (x["task"], x["bonus"], x["extra"]) == (task, bonus, [])]


def _title(task: str) -> str:
    return " ".join([TASKS[task].title, *(f"`{x}`" for x in TASKS[task].overrides)])


def _returns(runs: list[Result]) -> str:
    return ", ".join(f"{run['package_return']:.2f}" for run in runs) or "not run"


def _frames(runs: list[Result]) -> str:
    return ", ".join(f"{run['summary']['frames'] / 1e6:.2f}M" for run in runs)


def minigrid_default() -> str:
    rows = []
    for task in TASKS:
        runs = hard_runs(task, DEFAULT)
        minutes = ", ".join(f"{run['summary']['wall_seconds'] / 60:.1f}" for run in runs)
        budget = f"{TASKS[task].frames / 1e6:g}M"
        rows.append([_title(task), budget, _returns(runs), _frames(runs), minutes])
    return markdown(["task", "budget", "return", "frames used", "minutes"], rows)


def minigrid_noise() -> str:
    each = {bonus: hard_runs("noisy_multiroom", bonus) for bonus in (DEFAULT, "etd")}
    rows = [[f"`{bonus}`", _returns(runs), _frames(runs)] for bonus, runs in each.items()]
    return markdown(["`bonus=`", "return with noise", "frames used"], rows)


def minigrid_bonuses() -> str:
    """The best come first: by their returns to one digit, and then by the frames they needed."""

    def rank(bonus: str) -> tuple[float, float]:
        firsts = [run for task in COMPARED for run in hard_runs(task, bonus)[:1]]
        returns = sum(round(run["package_return"], 1) for run in firsts)
        return -round(returns, 1), sum(run["summary"]["frames"] for run in firsts)

    bonuses = sorted({x["bonus"] for x in _all_runs() if x["task"] in COMPARED and not x["extra"]})
    rows = [
        [
            f"`{bonus}`",
            *(cell(hard_runs(x, bonus)) for x in COMPARED for cell in (_returns, _frames)),
        ]
        for bonus in sorted(bonuses, key=rank)
    ]
    return markdown(["`bonus=`", *(y for x in COMPARED for y in (_title(x), "frames used"))], rows)
