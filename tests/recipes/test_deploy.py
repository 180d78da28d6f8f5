"""An agent outside its own env: `act`, `attach` and `export` all choose what it would there."""

import subprocess
import sys

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import GymWrapper

from tests.own_envs import Line, Sampled
from tests.recipes.driving import run, weights
from trl_explore.envs import EnvError
from trl_explore.recipes import load_agent
from trl_explore.runs import RunError, export_agent

R2D2, PPO, DQN, SAC = "r2d2_curiosity", "ppo_bonus", "dqn", "sac_bonus"
DREAMER, MULTITASK = "curious_dreamer", "multitask_dqn"
GREEDY = {PPO: ["eval.greedy=true"], SAC: [], DREAMER: [], "latent_ode_mpc": []}
STEPS = 16

SPACES = {
    "Choices": (spaces.Discrete(5, start=3), spaces.Discrete(3, start=-1)),
    "Switches": (spaces.MultiBinary(4), spaces.MultiBinary(3)),
    "Dials": (spaces.MultiDiscrete([3, 4], start=[1, -2]), spaces.MultiDiscrete([2, 5])),
    "Sheet": (spaces.Box(0, 500, (2, 3), np.float64), spaces.Box(-3, 7, (2, 2), np.float64)),
}
for name, (seen, taken) in SPACES.items():
    if f"{name}-v0" not in gymnasium.registry:
        gymnasium.register(f"{name}-v0", Sampled, kwargs={"observations": seen, "actions": taken})

ROOM, EVERYTHING = "tests.own_envs:Room-v0", "tests.own_envs:Everything-v0"
GYM = [
    (R2D2, "Blackjack-v1", {}),
    (PPO, ROOM, {"camera": True, "mask": "info"}),
    (SAC, "Sheet-v0", {}),
    (DQN, "Choices-v0", {}),
    (PPO, EVERYTHING, {"continuous": True}),
    (PPO, "Switches-v0", {}),
    (PPO, "Dials-v0", {}),
    (R2D2, ROOM, {"mask": "entry", "unit": 1000}),
    (DQN, ROOM, {"mask": "method"}),
    (R2D2, EVERYTHING, {}),
    (R2D2, "tests.toy_envs:Pixels-v0", {}),
    (DQN, "tests.toy_envs:Pixels-v0", {}),
    ("curl_dqn", "tests.toy_envs:Pixels-v0", {}),
]
BUILT_IN = [
    (R2D2, "env=labyrinth"),
    ("curl_dqn", "env=catch"),
    (PPO, "env=minigrid"),
    (R2D2, "env=atari"),
    (DQN, "env=windy"),
    (PPO, "env=labyrinth"),
    (SAC, "env=dmc"),
    ("latent_ode", "env=windy"),
]


def lively(folder, recipe, *overrides):
    """Return a greedy agent with large random weights, whose actions follow all that it sees."""
    run(folder, *overrides, recipe=recipe)
    greedy = GREEDY.get(recipe, ["eval.epsilon=0"])
    generator, saved = torch.Generator().manual_seed(0), weights(folder)
    for name, value in load_agent(folder).networks.named_parameters():
        if value.ndim > 1 and name in saved:
            size = 2 / value[0].numel() ** 0.5
            drawn = size * torch.randn(value.shape, generator=generator)
            saved[name] = drawn - drawn.flatten(1).mean(1).view(-1, *[1] * (value.ndim - 1))
        elif name.endswith("bias") and name in saved:
            saved[name] = torch.zeros_like(value)
    torch.save(saved, folder / "weights.pt")
    return load_agent(folder, "eval.episodes=1", *greedy)


def in_gym(folder, recipe, name, kwargs):
    given = ",".join(f"{key}:{value}" for key, value in kwargs.items())
    return lively(folder, recipe, "env=gym", f"env.id={name}", f"env.kwargs={{{given}}}")


class Recorded(gymnasium.Wrapper):
    """Lists what an agent was shown before each action, and the action."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = []

    def _show(self, observation, reward, info):
        has_method = hasattr(self.unwrapped, "action_masks")
        self.shown = observation, reward, info, self.unwrapped.legal() if has_method else None

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self._show(observation, None, info)
        return observation, info

    def step(self, action):
        self.steps.append((*self.shown, np.asarray(action).copy()))
        observation, reward, *ended, info = self.env.step(action)
        self._show(observation, reward, info)
        return observation, reward, *ended, info


def as_in_training(agent, name, kwargs):
    """Play through the code that training uses, over several episodes."""
    env = Recorded(gymnasium.make(name, **kwargs))
    attached = agent.attach(env)
    attached.set_seed(0)
    torch.manual_seed(0)
    attached.rollout(STEPS, agent.policy, break_when_any_done=False)
    return env.steps


def in_its_own_env(agent):
    torch.manual_seed(0)
    agent.env.set_seed(0)
    played, steps = agent.env.rollout(STEPS, agent.policy, break_when_any_done=False)[0], []
    planes = getattr(agent.env, "base_env", agent.env).observation_spec["observation"].shape[1]
    for t, step in enumerate(played):
        is_first = t == 0 or played["next", "done"][t - 1]
        reward = None if is_first else played["next", "reward"][t - 1].item()
        info = {"elapsed": step["elapsed"].item()} if "elapsed" in step else {}
        action = step["action"].detach().numpy()
        steps.append((step["observation"][-planes:].numpy(), reward, info, None, action))
    return steps


def replay(agent, steps, task=None):
    for observation, reward, info, mask, expected in steps:
        if reward is None:
            agent.reset(task)
        action = agent.act(observation, reward, info, action_mask=mask)
        np.testing.assert_allclose(action, expected, atol=1e-4)
        yield action


def named(observation, name="observation"):
    if not isinstance(observation, dict | tuple):
        return {name: observation}
    parts = observation.items() if isinstance(observation, dict) else enumerate(observation)
    return {x: y for key, part in parts for x, y in named(part, f"{name}.{key}").items()}


def opened(path):
    """Return a file's inputs at zero, and a function from inputs to outputs, all in NumPy."""
    if path.suffix == ".pt2":
        program = torch.export.load(path)
        zeros, step = program.example_inputs[0][0], program.module()

        def call(inputs):
            outputs = step({name: torch.tensor(inputs[name]) for name in zeros})
            return {name: x.detach().numpy() for name, x in outputs.items()}

        return {name: np.zeros_like(x.numpy()) for name, x in zeros.items()}, call
    session = onnxruntime.InferenceSession(path)
    names, floats = [x.name for x in session.get_outputs()], {"float": "f4", "double": "f8"}
    zeros = {
        x.name: np.zeros(x.shape, floats.get(x.type[7:-1], x.type[7:-1]))
        for x in session.get_inputs()
    }
    return zeros, lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def check_file(path, steps):
    zeros, call = opened(path)
    state = {}
    for observation, reward, info, mask, expected in steps:
        given = (
            named(observation) | info | {"reward": reward or 0} | ({} if reward is None else state)
        )
        given.setdefault("action_mask", given.get("observation.action_mask", mask))
        outputs = call({x: np.array(given.get(x, zero), zero.dtype) for x, zero in zeros.items()})
        np.testing.assert_allclose(outputs.pop("action"), expected, rtol=1e-4, atol=2e-4)
        state = {name.removeprefix("next_"): x for name, x in outputs.items()}
    return zeros


def check_everywhere(agent, steps, folder, task=None):
    assert len({np.asarray(step[-1]).tobytes() for step in steps}) > 1, "It always does the same."
    actions = list(replay(agent, steps, task))
    for name in ("agent.pt2", "agent.onnx"):
        export_agent(agent, folder / name, task=task)
        zeros = check_file(folder / name, steps)
    return actions, zeros


@pytest.mark.parametrize(("recipe", "name", "kwargs"), GYM, ids=str)
@pytest.mark.slow_except(name="Blackjack-v1")
def test_act_and_both_files_play_a_gymnasium_env_as_training_does(tmp_path, recipe, name, kwargs):
    agent = in_gym(tmp_path, recipe, name, kwargs)
    actions, zeros = check_everywhere(agent, as_in_training(agent, name, kwargs), tmp_path)
    assert all(map(gymnasium.make(name, **kwargs).action_space.contains, actions))
    assert ("reward" in zeros) == (recipe == R2D2)
    assert any(x.startswith("state.") for x in zeros) or recipe not in (R2D2, PPO)


@pytest.mark.parametrize(("recipe", "env"), BUILT_IN)
@pytest.mark.slow
def test_they_play_our_own_tasks_as_training_does(tmp_path, recipe, env):
    agent = lively(tmp_path, recipe, env)
    check_everywhere(agent, in_its_own_env(agent), tmp_path)


@pytest.mark.parametrize(
    ("recipe", "name"),
    [(DREAMER, ROOM), ("latent_ode_mpc", "Pendulum-v1")],
)
@pytest.mark.slow
def test_an_agent_with_a_world_model_acts_as_in_training(tmp_path, recipe, name):
    agent = in_gym(tmp_path, recipe, name, {})
    steps = as_in_training(agent, name, {})
    torch.manual_seed(0)
    assert len(list(replay(agent, steps))) == STEPS


@pytest.mark.slow
def test_a_multi_task_agent_plays_the_task_that_is_named(tmp_path):
    agent = lively(tmp_path, MULTITASK, "env.id=[CartPole-v1,Acrobot-v1]")
    with pytest.raises(RunError, match="name one: CartPole-v1, Acrobot-v1"):
        agent.reset()
    played = agent.env.rollout(STEPS, agent.policy)
    for row, (task, width) in enumerate({"CartPole-v1": 4, "Acrobot-v1": 6}.items()):
        steps = [(x["observation"][:width], None, {}, None, x["action"]) for x in played[row]]
        assert len(list(replay(agent, steps, task))) == played.shape[1]
        export_agent(agent, tmp_path / "one.onnx", task=task)
        check_file(tmp_path / "one.onnx", steps)


@pytest.mark.slow
def test_an_agent_of_a_torchrl_env_takes_and_gives_what_that_env_does(tmp_path):
    agent, env = lively(tmp_path, DQN, "env=torchrl", "env.id=tests.own_envs:Line"), Line()
    agent.reset()
    step = env.reset()
    for _ in range(5):
        step["action"] = agent.act(step)
        assert env.action_spec.is_in(step["action"])
        step = env.step_mdp(env.step(step))  # It raises if the mask is ignored.


@pytest.fixture(scope="module")
def blackjack(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("blackjack"), "env=gym", "env.id=Blackjack-v1")
    return folder


def test_attach_takes_a_stock_torchrl_env_whose_specs_differ(blackjack):
    agent = load_agent(blackjack)
    env = agent.attach(GymWrapper(gymnasium.make("Blackjack-v1")))
    assert env.rollout(9, agent.policy, break_when_any_done=False)["next", "done"].any()
    with pytest.raises(ValueError, match="attach takes one Gymnasium env"):
        agent.attach(gymnasium.make_vec("Blackjack-v1", 2))
    with pytest.raises(ValueError, match="Its observations are Box"):
        agent.attach(gymnasium.make("CartPole-v1"))


def test_act_says_what_is_wrong_with_a_call(blackjack):
    agent = load_agent(blackjack)
    with pytest.raises(RunError, match=r"Call agent\.reset\(\)"):
        agent.act((14, 3, 0))
    with pytest.raises(RunError, match="has one task"):
        agent.reset("Pong")
    agent.reset()
    for observation in [(14, 3), (40, 3, 0), ((14, 3, 0), {}), None, (np.nan, 3, 0)]:
        with pytest.raises(EnvError, match=r"^act\(\)"):
            agent.act(observation)
    assert agent.act((14, 3, 0)) in (0, 1)
    with pytest.raises(EnvError, match=r"act\(observation, reward\)"):
        agent.act((15, 3, 0))
    with pytest.raises(EnvError, match="the reward is nan"):
        agent.act((15, 3, 0), np.nan)


@pytest.mark.slow
def test_the_command_writes_a_file_that_needs_only_torch(blackjack, cli, tmp_path):
    status, said = cli("export", blackjack, "--out", "new/my agent.pt2")
    assert status == 0 and "observation.0: [] of int64" in said and "next_state." in said
    script = (
        "import sys, torch; sys.modules['trl_explore'] = sys.modules['tensordict'] = None;"
        "program = torch.export.load('new/my agent.pt2');"
        "assert program.module()(*program.example_inputs[0])['action'] in (0, 1)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert cli("export", blackjack, "--out", "agent.zip") == (
        1,
        "agent.zip must end in .pt2 or .onnx.\n",
    )


@pytest.mark.parametrize(
    ("recipe", "overrides", "reason"),
    [
        ("representations", [], "has no trained policy"),
        ("latent_ode", ["model.solver=adaptive"], "adaptive ODE solver"),
        ("latent_ode", ["eval.gaps=model"], "eval.gaps=env"),
    ],
)
@pytest.mark.slow_except(recipe="representations")
def test_an_agent_that_cannot_be_exported_says_why(tmp_path, cli, recipe, overrides, reason):
    run(tmp_path / "run", *overrides, recipe=recipe)
    status, said = cli("export", "run", "--out", "agent.onnx")
    assert status == 1 and reason in said and not (tmp_path / "agent.onnx").exists()


def test_an_agent_that_reads_a_bonus_with_a_memory_says_why_it_is_not_exported(tmp_path):
    run(tmp_path, "bonus=count", "total_frames=208")
    with pytest.raises(RunError, match="reads a bonus that has a memory"):
        export_agent(load_agent(tmp_path), tmp_path / "agent.pt2")
