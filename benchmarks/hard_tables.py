"""The tables of `docs/results.md` on MiniGrid, from the results of `hard_tasks.py`."""

from benchmarks import records
from benchmarks.hard_tasks import COMPARED, DEFAULT, TASKS
from benchmarks.learning_tables import Result
from benchmarks.records import markdown

_ABLATIONS = {
    "disagreement": "`disagreement`, with the default setting",
    "disagreement learner.entropy_coeff=0.03": "with an entropy weight of 0.03",
    "disagreement learner.minibatches=4 learner.epochs=3 learner.lr=1e-3 bonus.lr=5e-4": (
        "with 12 updates per rollout in place of 32, at half the learning rates"
    ),
    "disagreement bonus.lr=2e-4": "with only the ensemble's learning rate divided by five",
    "disagreement env.num_envs=128 actor.steps_per_turn=32 env.stagger=false": (
        "with 32-step rollouts of 128 envs that are not staggered"
    ),
    "none": "`none`, with the default setting",
}


def _all_runs() -> list[Result]:
    files = sorted((records.RESULTS / "hard_tasks").glob("*.json"))
    return [records.load(f"hard_tasks/{file.stem}") for file in files]


def hard_runs(task: str, bonus: str, *extra: str) -> list[Result]:
    wanted = (task, bonus, list(extra))
    return [x for x in _all_runs() if (x["task"], x["bonus"], x["extra"]) == wanted]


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


def disagreement() -> str:
    rows = []
    for arguments, label in _ABLATIONS.items():
        bonus, *extra = arguments.split()
        rows.append([label, _returns(hard_runs("doorkey", bonus, "total_frames=6e5", *extra))])
    return markdown(["bonus and setting", "return"], rows)
