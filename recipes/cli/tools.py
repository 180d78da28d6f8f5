"""``trl-explore evaluate``, ``export`` and ``report``."""

import functools
from contextlib import closing
from pathlib import Path

import numpy as np

from trl_explore import runs
from trl_explore.recipes.cli.agents import load_agent, saved_config
from trl_explore.recipes.cli.tool_options import parse
from trl_explore.recipes.parts.setup import seed_everything
from trl_explore.runs.files import as_path, writing
from trl_explore.runs.plots import save_episode
from trl_explore.runs.progress import as_score
from trl_explore.runs.report import estimate, write_report
from trl_explore.runs.summary import as_json, result_details


def evaluate(arguments: list[str]) -> None:
    options = parse("evaluate", arguments)
    overrides = list(options.overrides)
    if options.episodes is not None:
        overrides.append(f"eval.episodes={options.episodes}")

    # Scrambled, or `--seed 0` would replay the first training episodes of `seed=0`.
    seed_everything(int(np.random.SeedSequence(options.seed).generate_state(1)[0]))
    config = saved_config(options.run, overrides)[1]
    load = functools.partial(load_agent, device=options.device, best=options.best)
    agent, episodes = load(options.run, *overrides), config.eval.episodes
    with closing(agent.env):
        result = runs.evaluate(
            agent.env,
            agent.policy,
            episodes,
            agent.gamma,
            record=False,
            info_keys=config.env.info_keys,
        )
    figures = result.figures()
    if options.json:
        each = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist()}
        print(as_json(figures | each))
    else:
        mean, low, high = estimate(result.returns, "mean")
        interval = f" (95% interval: {as_score(low)} to {as_score(high)})" if episodes > 1 else ""
        print(
            f"Return {as_score(mean)}{interval} and {figures['eval_length_mean']:.1f} steps an "
            f"episode, over {episodes} fresh episodes."
        )
        for line in result_details(figures):
            print(line)
    if options.draw:
        agent = load(options.run, *overrides, "eval.episodes=1")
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


def export(arguments: list[str]) -> None:
    options = parse("export", arguments)
    agent = load_agent(options.run, *options.overrides, best=options.best)
    with closing(agent.env):
        print(runs.export_agent(agent, as_path(options.out), task=options.task))


def report(arguments: list[str]) -> None:
    options = parse("report", arguments)
    try:
        ranges = {task: (float(low), float(high)) for task, low, high in options.range}
    except ValueError as error:
        raise runs.RunError(f"--range takes a task and two numbers: {error}.") from None
    files = [as_path(file) for file in options.out or ["report.html"]]
    chosen = {"score": options.score, "curve": options.curve, "task_keys": options.task}
    print(write_report(options.runs, files, options.ignore, ranges=ranges, **chosen))
