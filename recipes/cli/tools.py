"""Loading a run's agent, and the commands that do not train."""

import dataclasses
import shutil
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from trl_explore import runs
from trl_explore.recipes.cli.arguments import flattened, nested, parsed, tidy, whole_numbers
from trl_explore.recipes.cli.composing import as_literal, saved_config
from trl_explore.recipes.cli.messages import explained
from trl_explore.recipes.cli.scripts import recipe_named, recipe_of_run
from trl_explore.recipes.common.classes import forbid_imports_from
from trl_explore.runs.files import as_path, writing
from trl_explore.runs.folder import read_config
from trl_explore.runs.plots import save_episode
from trl_explore.runs.progress import as_score
from trl_explore.runs.report import estimate, write_report
from trl_explore.runs.resources import choose_device
from trl_explore.runs.states import seed_everything
from trl_explore.runs.summary import as_json, result_details
from trl_explore.runs.weights import load_weights, read_weights
from trl_explore.transforms.bonuses.carried import CARRIED


class SavedRun:
    """A run folder's script, and its config with some ``env.*`` and ``eval.*`` keys changed."""

    def __init__(self, run: str | Path, overrides: Sequence[str] = ()) -> None:
        self.folder = as_path(run)
        name, saved = read_config(self.folder)
        forbid_imports_from(self.folder)
        self.recipe = recipe_of_run(name, saved["script"])
        with explained(self.recipe.config):
            given = parsed(tidy(overrides, self.recipe.config))
        for key in given:
            if key == "env.max_steps":
                raise runs.SettingError(
                    "env.max_steps is the limit in training: use eval.max_steps."
                )
            if not key.startswith(("env.", "eval.")) or key == "env.name":
                raise runs.SettingError(
                    f"{key} cannot apply to a trained agent: only env.* and eval.* can."
                )
        # One entry of a dictionary, such as env.kwargs, leaves its others as they were.
        env = as_literal({"env": saved["env"]})
        changes = whole_numbers(nested(dict(flattened(env)) | given))
        self.config = saved_config(self.recipe, self.folder, dict(flattened(changes)))
        self.recipe.say_what_changed(self.config, saved["code"])
        if "env.id" in given:
            self.config.env.follow_its_name(given)
        self.config.env.check_together()

    def agent(self, device: str = "cpu", *, best: bool = False) -> runs.Agent:
        weights, kind = read_weights(self.folder, best=best), self.recipe.agent
        chosen = choose_device(device, slower_on_a_gpu=self.config.SLOWER_ON_A_GPU)
        with torch.no_grad():
            env = kind.make_env(self.config, chosen, "evaluation")
            networks = kind(self.config, env)
        # A count may have no weights at all.
        needed = [key for key in networks.state_dict() if f".{CARRIED}" not in key]
        names = {key.partition(".")[0] for key in needed}
        names |= networks.keys() & {key.partition(".")[0] for key in weights}
        load_weights(networks, weights, sorted(names))
        return networks.eval().to_evaluate(env)


def evaluate(options: Namespace) -> None:
    overrides = list(options.overrides)
    if options.episodes is not None:
        overrides.append(f"eval.episodes={options.episodes}")

    # Scrambled, or `--seed 0` would replay the first training episodes of `seed=0`.
    seed_everything(int(np.random.SeedSequence(options.seed).generate_state(1)[0]))
    run = SavedRun(options.run, overrides)
    config, agent = run.config, run.agent(options.device, best=options.best)
    episodes = config.eval.episodes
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
        config.eval = dataclasses.replace(config.eval, episodes=1)
        agent = run.agent(options.device, best=options.best)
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


def export(options: Namespace) -> None:
    agent = SavedRun(options.run, options.overrides).agent(best=options.best)
    with closing(agent.env):
        print(runs.export_agent(agent, as_path(options.out), task=options.task))


def report(options: Namespace) -> None:
    try:
        ranges = {task: (float(low), float(high)) for task, low, high in options.range}
    except ValueError as error:
        raise runs.RunError(f"--range takes a task and two numbers: {error}.") from None
    files = [as_path(file) for file in options.out or ["report.html"]]
    chosen = {"score": options.score, "curve": options.curve, "task_keys": options.task}
    print(write_report(options.runs, files, options.ignore, ranges=ranges, **chosen))


def copy(options: Namespace) -> None:
    ours, script = recipe_named(options.recipe).path, as_path(options.script).with_suffix(".py")
    if script.exists():
        raise runs.RunError(f"{script} exists already: choose a new name.")
    tuned = Path("configs", options.recipe)
    with writing(script):
        if not (script.parent / tuned).exists():  # An earlier copy's may have been edited.
            shutil.copytree(ours.parent / tuned, script.parent / tuned)
        script.write_bytes(
            ours.read_bytes().replace(f"recipes/{ours.name}".encode(), script.name.encode())
        )
    print(f"Run it with `python {script}`. Its tuned values are in {script.parent / tuned}.")
