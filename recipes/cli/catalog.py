"""The recipes and the tools, with the tools' options. Reading them does not load torch."""

import argparse
from pathlib import Path

RECIPES = {
    "r2d2_curiosity": "R2D2 with latent-world-model curiosity, or another bonus",
    "ppo_bonus": "recurrent PPO with any bonus",
    "sac_bonus": "soft actor-critic with any bonus, or MaxInfoSAC",
    "representations": "a self-supervised encoder on random play, scored by a probe",
    "dqn": "prioritized double DQN with any bonus",
    "curl_dqn": "DQN from pixels, with CURL and augmentation",
    "multitask_dqn": "one DQN for several tasks, with shared hidden layers",
    "latent_ode": "a continuous-time world model, and a policy learned inside it",
    "latent_ode_mpc": "planning with a continuous-time world model, on continuous control",
    "curious_dreamer": "DreamerV3 with Curious Replay and Plan2Explore",
}
TOOLS = {
    "evaluate": "score a run's agent on fresh episodes, and render them",
    "export": "write a run's agent as a .pt2 or .onnx file",
    "report": "compare runs in an HTML page, a table or a figure",
    "copy": "copy a recipe's script and tuned values, to make them your own",
}


def parse(tool: str, arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        f"trl-explore {tool}", description=f"{TOOLS[tool][0].upper()}{TOOLS[tool][1:]}."
    )
    {"evaluate": _evaluate, "export": _export, "report": _report, "copy": _copy}[tool](parser)
    return parser.parse_intermixed_args(arguments)


def _agent(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("overrides", nargs="*", default=[], help=f"such as {example}")
    parser.add_argument(
        "--best", action="store_true", help="take the weights that eval.every found best"
    )


def _evaluate(parser: argparse.ArgumentParser) -> None:
    _agent(parser, "eval.epsilon=0 env.size=5")
    parser.add_argument("--episodes", type=_count, help="by default, as many as the run played")
    parser.add_argument("--seed", type=_count, default=0)
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, cuda:N or auto")
    parser.add_argument(
        "--draw", type=_count, nargs="?", const=1, default=0, metavar="N", help="render N episodes"
    )
    parser.add_argument("--out", type=Path, help="where drawings go; by default RUN/episodes")
    parser.add_argument("--json", action="store_true", help="print every episode's score as JSON")


def _export(parser: argparse.ArgumentParser) -> None:
    _agent(parser, "eval.epsilon=0 or eval.greedy=true")
    parser.add_argument("--out", type=Path, required=True, help="a file that ends in .pt2 or .onnx")
    parser.add_argument("--task", help="which task of a multi-task agent")


def _report(parser: argparse.ArgumentParser) -> None:
    def repeated(name: str, metavar: str | tuple[str, ...], meaning: str) -> None:
        count = None if isinstance(metavar, str) else len(metavar)
        meaning += "; may be repeated"
        parser.add_argument(
            name, action="append", default=[], nargs=count, metavar=metavar, help=meaning
        )

    parser.add_argument("runs", type=Path, nargs="+", help="run folders, or folders that hold them")
    repeated("--out", "FILE", "a .html page (report.html), .csv or .tex table, .pdf or .svg figure")
    parser.add_argument(
        "--score",
        metavar="NAME",
        help="the entry of summary.json to compare; by default the return",
    )
    parser.add_argument(
        "--curve", metavar="NAME", help="the column of metrics.csv that a .pdf or .svg figure plots"
    )
    repeated("--ignore", "KEY", "a config key that should not split groups")
    repeated("--task", "KEY", "a config key that tells tasks apart, such as env.kwargs.map_name")
    repeated("--range", ("TASK", "LOW", "HIGH"), "the scores that count as 0 and 1 on a task")


def _copy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("script", type=Path, help="the new file, such as my_ppo.py")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 0 up")
    return int(text)
