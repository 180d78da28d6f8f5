"""The runs that each release saved, and the script that records those of today's format.

    python -m tests.recipes.saved FORMAT

Beside each run lies its `future.pt`: what the saved simulators went on to do, under fixed actions,
in the release that recorded it. Never record a format again once it is released.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from tests.recipes.driving import Killed, command, killed_at, resume, run
from trl_explore.data import Trajectories
from trl_explore.envs import TaskBatch
from trl_explore.runs.folder import is_run, read_config
from trl_explore.runs.states import CollectorState, RandomState

SAVED = Path(__file__).parent / "saved_runs"
STEPS = 40  # Longer than a smoke run's time limit, so that every env is also reset.

RUNS = {
    "r2d2_curiosity": "r2d2_curiosity",
    "ppo_bonus": "ppo_bonus",
    "sac_bonus": "sac_bonus",
    "representations": "representations env=labyrinth",
    "dqn": "dqn bonus=rnd",
    "curl_dqn": "curl_dqn replay.capacity=160",
    "multitask_dqn": "multitask_dqn",
    "latent_ode": "latent_ode env=windy",
    "latent_ode_mpc": "latent_ode_mpc env=gym env.id=tests.toy_envs:Drift-v0",
    "curious_dreamer": "curious_dreamer",
    "dict_observation": "ppo_bonus env=gym env.id=tests.own_envs:Room-v0 env.kwargs={camera:true}",
    "killed_in_gymnasium": "r2d2_curiosity env=gym env.id=Acrobot-v1 bonus=e3b",
}
SWEEP = "dqn -m preset=smoke device=cpu seed=0,1 hydra.launcher.n_jobs=1 checkpoint_keep=1"
EPISODES = [
    {"times": [0.0, 0.5, 2.0], "observations": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]},
    {"times": [1.0, 4.0], "observations": [[7.0, 8.0], [9.0, 0.0]], "mask": [[1, 1], [1, 0]]},
]


def saved_runs():
    return sorted(path for path in SAVED.iterdir() if is_run(path))


def play_on(folder, actions=None):
    """Resume a run, and step its simulators in its place. Return None if they were restarted."""
    collectors, steps = [], []
    load_collector, load_generators = CollectorState.load_state_dict, RandomState.load_state_dict

    def note(part, state):
        load_collector(part, state)
        collectors.append(part)

    def play(part, state):  # The generators are restored last.
        load_generators(part, state)
        if not collectors[0].restarted:
            steps.extend(_steps(collectors[0], actions))
        raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(CollectorState, "load_state_dict", note)
        patch.setattr(RandomState, "load_state_dict", play)
        resume(folder, recipe=read_config(folder)[0])
    return torch.stack(steps).apply(_shortened).to_dict() if steps else None


def _shortened(values):
    """An image is kept as one weighted sum of its pixels."""
    if values.dtype != torch.uint8:
        return values
    return (values.flatten(2) * torch.arange(1, values[0, 0].numel() + 1)).sum(2)


def _steps(collector_state, actions):
    env = getattr(collector_state.env, "base_env", collector_state.env)
    state = collector_state.collector._carrier.select(*env.observation_keys, *env.done_keys)
    for t in range(STEPS):
        action = _random_action(env) if actions is None else actions[t]
        step, state = env.step_and_maybe_reset(state.set("action", action))
        after = step["next"].select("observation", "reward", "terminated", "truncated")
        yield TensorDict(observation=step["observation"], action=action, next=after).clone()


def _random_action(env):
    with torch.random.fork_rng():  # An env may draw from torch's generator too.
        torch.seed()
        action = env.action_spec.rand()
    return action % 2 if isinstance(env, TaskBatch) else action  # Every task has two actions.


def record(version):
    with contextlib.chdir(SAVED):  # So that no file names a path of this machine.
        for name, words in RUNS.items():
            recipe, *overrides = words.split()
            with killed_at(300) if name.startswith("killed") else contextlib.nullcontext():
                run(f"{name}_format_{version}", *overrides, "checkpoint_keep=1", recipe=recipe)
    with tempfile.TemporaryDirectory(prefix="study") as scratch:
        assert command(*SWEEP.split(), "out=sweep", cwd=scratch).returncode == 0
        # As if it had been stopped before its second run began.
        unwanted = shutil.ignore_patterns("1_seed=1", "*.png", "*.gif", "multirun.yaml")
        shutil.copytree(Path(scratch, "sweep"), SAVED / f"sweep_format_{version}", ignore=unwanted)
    Trajectories.from_episodes(EPISODES).save(SAVED / f"trajectories_format_{version}.pt")

    for folder in saved_runs():
        if not (folder / "future.pt").exists():
            with tempfile.TemporaryDirectory() as scratch:
                future = play_on(shutil.copytree(folder, Path(scratch, "run")))
            torch.save(future, folder / "future.pt")
    for path in [*SAVED.rglob(".lock"), *SAVED.rglob("*.png")]:
        path.unlink()


if __name__ == "__main__":
    record(int(sys.argv[1]))
