"""``trl-explore evaluate`` and ``trl-explore report``."""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np

from trl_explore import runs
from trl_explore.recipes.cli.agents import load_agent, saved_config
from trl_explore.recipes.parts.setup import seed_everything
from trl_explore.runs.files import as_path, writing
from trl_explore.runs.plots.episode import save_episode
from trl_explore.runs.report import estimate, write_report
from trl_explore.runs.summary import as_json, result_details


def evaluate(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "trl-explore evaluate", description="Score a run's agent on fresh episodes."
    )
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument(
        "overrides", nargs="*", default=[], help="such as eval.epsilon=0 env.size=5"
    )
    parser.add_argument("--episodes", type=_count, help="by default, as many as the run played")
    parser.add_argument("--seed", type=_count, default=0)
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, cuda:N or auto")
    parser.add_argument(
        "--draw", type=_count, nargs="?", const=1, default=0, metavar="N", help="draw N episodes"
    )
    parser.add_argument("--out", type=Path, help="where drawings go; by default RUN/episodes")
    parser.add_argument("--json", action="store_true", help="print every episode's score as JSON")
    options = parser.parse_intermixed_args(arguments)
    overrides = list(options.overrides)
    if options.episodes is not None:
        overrides.append(f"eval.episodes={options.episodes}")

    # Scrambled, or `--seed 0` would replay the first training episodes of `seed=0`.
    seed_everything(int(np.random.SeedSequence(options.seed).generate_state(1)[0]))
    episodes = saved_config(options.run, overrides)[1].eval.episodes
    agent = load_agent(options.run, *overrides, device=options.device)
    with closing(agent.env):
        result = runs.evaluate(agent.env, agent.policy, episodes, agent.gamma, record=False)
    figures = result.figures()
    if options.json:
        each = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist()}
        print(as_json(figures | each))
    else:
        mean, low, high = estimate(result.returns, "mean")
        interval = f" (95% interval: {low:.2f} to {high:.2f})" if episodes > 1 else ""
        print(
            f"Return {mean:.2f}{interval} and {figures['eval_length_mean']:.1f} steps an episode, "
            f"over {episodes} fresh episodes."
        )
        for line in result_details(figures):
            print(line)
    if options.draw:
        agent = load_agent(options.run, *overrides, "eval.episodes=1", device=options.device)
        _draw(agent, options.draw, as_path(options.out or options.run / "episodes"))


def _draw(agent: runs.Agent, episodes: int, folder: Path) -> None:
    with closing(agent.env):
        for number in range(episodes):
            played = runs.evaluate(agent.env, agent.policy, 1)
            if not played.first.pictures:
                raise runs.RunError("This env cannot be drawn.")
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            paths = save_episode(folder / f"episode_{number}", played)
            runs.say(f"Return {played.first.score:g}: {', '.join(map(str, paths))}")


def report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "trl-explore report", description="Compare runs in one self-contained HTML page."
    )
    parser.add_argument("runs", type=Path, nargs="+", help="run folders, or folders that hold them")
    parser.add_argument(
        "--out", type=Path, default=Path("report.html"), help="by default %(default)s"
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="KEY",
        help="a key that should not split groups",
    )
    options = parser.parse_intermixed_args(arguments)
    print(write_report(options.runs, as_path(options.out), options.ignore))


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 0 up")
    return int(text)
