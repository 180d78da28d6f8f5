import functools

import pytest
import torch

from tests.recipes import driving
from tests.recipes.driving import after_each_turn, killed_at, rows, same_weights, weights
from trl_explore.data import SequenceReplayBuffer
from trl_explore.modules import ConvEncoder, QNetwork
from trl_explore.recipes import dqn as dqn_script
from trl_explore.recipes import load_agent
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.cli.scripts import recipe_named
from trl_explore.recipes.common.settings import groups_of
from trl_explore.recipes.multitask_dqn import InTurn
from trl_explore.runs import SettingError
from trl_explore.runs.optimizer import OPTIMIZERS

dqn, curl, multitask = (
    functools.partial(driving.run, recipe=name) for name in ("dqn", "curl_dqn", "multitask_dqn")
)
STEADY = "tests.toy_envs:Steady-v0"


@pytest.mark.slow
def test_each_option_changes_what_is_learned(tmp_path):
    options = [
        *(f"learner.optimizer={name}" for name in OPTIMIZERS),
        "learner.double=false",
        "learner.n_step=1",
        "learner.tau=0.1",
        "learner.target_every=1",
        "learner.distance=huber",
        "learner.lr_decay_frames=150",
        "replay.alpha=0",
        "replay.final_beta=0.4",
        "replay.new_priority=max",
        "actor.exploration=boltzmann",
    ]
    for place, option in enumerate(options):
        with killed_at(384):  # Spares the evaluation and the pictures.
            dqn(tmp_path / str(place), "env=labyrinth", "learner.lr=0.02", option)
    learned = {(folder / "weights.pt").read_bytes() for folder in tmp_path.iterdir()}
    assert len(learned) == len(options)


@pytest.mark.parametrize(
    "option", ["learner.optimizer=rmsprop_centered", "bonus=ride", "bonus=lwm"]
)
@pytest.mark.slow_except(option="learner.optimizer=rmsprop_centered")
def test_optimisers_and_bonuses_resume_exactly(tmp_path, option):
    dqn(tmp_path / "whole", "env=catch", option)
    with killed_at(300):
        dqn(tmp_path / "broken", "env=catch", option)
    driving.resume(tmp_path / "broken", recipe="dqn")
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_every_bonus_changes_the_values_unless_its_scale_is_zero(tmp_path):
    def values(name, *options):
        with killed_at(384):
            dqn(tmp_path / name, "env=labyrinth", *options)
        return weights(tmp_path / name)["q_network.head.2.weight"]

    for bonus in set(groups_of(recipe_named("dqn").config)["bonus"]) - {"none"}:
        paid, unpaid = (values(f"{bonus}{x}", f"bonus={bonus}", f"bonus.scale={x}") for x in (1, 0))
        assert not paid.equal(unpaid), bonus
    assert values("none").equal(weights(tmp_path / "count0")["q_network.head.2.weight"])


def test_exploration_and_the_importance_exponent_follow_their_schedules(tmp_path, monkeypatch):
    seen, actors, make = [], [], dqn_script.QActor
    monkeypatch.setattr(dqn_script, "QActor", lambda *x: actors.append(make(*x)) or actors[-1])

    def look(run):
        if run.frames in (96, 144, 384):
            beta = run._parts["replay"].sampler.beta
            seen.extend([*actors[0].epsilon[:3].tolist(), beta])

    options = ["actor.epsilon_start=[1,0.5,0.2]", "actor.epsilon_end=0.1", "replay.beta=0"]
    with after_each_turn(look):
        multitask(tmp_path, *options, "actor.decay_frames=[16,32,8]")
    # The warm-up is 40 frames of each task, so the second look is 8 after it.
    assert seen == pytest.approx([1, 1, 1, 0.25, 0.55, 0.4, 0.1, 0.375, 0.1, 0.1, 0.1, 1])


@pytest.mark.slow
def test_each_task_reaches_its_own_fixed_point_through_time_limits(tmp_path):
    tasks = [f"env.id=[{STEADY},Steady-v0]", "env.max_steps=5", "learner.gamma=[0.9,0.5]"]
    tasks += ["env.normalize_rewards=false"]
    pace = ["total_frames=1600", "learner.frames_per_update=1", "learner.final_lr_factor=0"]
    multitask(tmp_path, *tasks, *pace, "learner.lr=0.03", "replay.alpha=0", "score.every=1e4")
    values = load_agent(tmp_path).networks["q_network"](torch.ones(2, 1))
    assert values.amax(1).tolist() == pytest.approx([10, 2], rel=0.03)


def test_each_tasks_buffer_takes_only_its_own_errors():
    from trl_explore.envs import Labyrinth

    buffers = [SequenceReplayBuffer(10, unroll=1, alpha=1, step_keys=["task"]) for _ in range(3)]
    for task, buffer in enumerate(buffers):
        buffer.extend(Labyrinth().rollout(2).set("task", torch.full((1, 2), task)))

    batch = InTurn(buffers).sample(3 * 64)
    assert batch["task"][:, 0].tolist() == 64 * [0, 1, 2]
    index = batch["index"][:, 0]
    InTurn(buffers).update_priority(index, 10 * batch["task"][:, 0] + index)
    masses = torch.stack([buffer.sampler.table.mass[:2] for buffer in buffers])
    assert masses.round().tolist() == [[0, 1], [10, 11], [20, 21]]


def test_scoring_more_often_leaves_training_alone_and_the_best_block_is_kept(tmp_path):
    blocks, tasks = [], "env.id=[CartPole-v1,Acrobot-v1]"
    multitask(tmp_path / "seldom", tasks, "learner.lr=0.05")
    with after_each_turn(lambda x: blocks.append(x.networks.q_network.shared[0].weight.clone())):
        multitask(tmp_path / "often", tasks, "learner.lr=0.05", "score.every=16", "report_every=16")
    seldom, often = weights(tmp_path / "seldom"), weights(tmp_path / "often")
    assert all(often[name].equal(x) for name, x in seldom.items() if name.startswith("q_network"))
    totals = [
        sum(float(x) for name, x in row.items() if name.startswith("score_"))
        for row in rows(tmp_path / "often")
    ]
    best = totals.index(max(totals))
    assert often["best_shared.0.weight"].equal(blocks[best]) and not blocks[best].equal(blocks[-1])


def test_a_loaded_block_reaches_the_target_network_and_stays_frozen_until_its_frame(tmp_path):
    multitask(tmp_path / "source")
    block, seen = weights(tmp_path / "source")["best_shared.0.weight"], {}

    def look(run):
        target = run._parts["target_network"].state_dict()["module.0.module.shared.0.weight"]
        network = run.networks.q_network
        seen[run.frames] = (network.shared[0].weight.equal(block), target.equal(block))
        seen["head", run.frames] = network.heads[0].weight.clone()

    transfer = ["env.id=Acrobot-v1", f"shared.load={tmp_path / 'source'}", "seed=1"]
    with after_each_turn(look):
        multitask(tmp_path / "new", *transfer, "shared.frozen_until=200")
    assert seen[8] == seen[200] == (True, True) and not seen[208][0]
    assert not seen["head", 8].equal(seen["head", 200])

    message = r"shared.0.bias is \[16\] in the saved run, but \[32\] in this one"
    with pytest.raises(SettingError, match=message):
        multitask(tmp_path / "wide", *transfer, "network.shared_sizes=[32]")
    assert not (tmp_path / "wide").exists()


@pytest.mark.parametrize(
    ("variant", "contrasts", "augments"),
    [("curl", 1, 1), ("augment_only", 0, 1), ("plain", 0, 0), ("reference", 1, 0)],
)
def test_what_each_variant_trains_on(tmp_path, monkeypatch, variant, contrasts, augments):
    shades, forward = set(), QNetwork.forward
    spy = lambda self, x: (shades.update(x.unique().tolist()), forward(self, x))[1]  # noqa: E731
    monkeypatch.setattr(QNetwork, "forward", spy)
    curl(tmp_path, f"variant={variant}")
    assert (shades != {0, 128, 255}) == augments and (
        "loss_curl" in rows(tmp_path)[-1]
    ) == contrasts


def test_the_overlay_reaches_both_losses_and_not_the_actor(tmp_path, monkeypatch):
    seen, forward = set(), ConvEncoder.forward

    def spy(self, frames):
        seen.add((torch.is_grad_enabled(), set(frames.unique().tolist()) <= {0, 128, 255}))
        return forward(self, frames)

    monkeypatch.setattr(ConvEncoder, "forward", spy)
    curl(tmp_path, "augment.intensity=0", "augment.overlay=0.5")
    assert (True, True) not in seen and {(True, False), (False, True)} <= seen


def test_the_key_encoder_trails_the_encoder_and_is_not_the_target_network(tmp_path):
    seen = []

    def look(run):
        encoders = run.networks.q_network.encoder, run.networks.curl.key_encoder
        target = run._parts["target_network"].state_dict()
        target = target["module.0.module.encoder.convolutions.0.bias"]
        seen.append([*(x.convolutions[0].bias.clone() for x in encoders), target.clone()])

    with after_each_turn(look):
        curl(tmp_path, "learner.lr=0", "curl.lr=0.01", "learner.target_every=1000")
    (_, key, _), (online, moved_key, target) = seen[-2:]
    torch.testing.assert_close(moved_key, 0.95 * key + 0.05 * online)
    assert target.equal(seen[0][0]) and not target.equal(online)


def test_the_papers_preset_is_on_atari_unless_told_otherwise():
    cfg = load_config("curl_dqn", ["preset=paper"])
    assert (cfg.env.name, cfg.env.frame_stack, cfg.variant) == ("atari", 4, "reference")
    assert load_config("curl_dqn", ["preset=paper", "env=catch"]).env.name == "catch"


@pytest.mark.parametrize(
    ("recipe", "overrides", "graphs"),
    [
        ("dqn", "bonus=lwm bonus.plus={e3b:1} learner.max_grad_norm=1", 2),
        ("curl_dqn", "", 2),
        ("multitask_dqn", "replay.alpha=0", 1),
    ],
)
@pytest.mark.slow
def test_each_update_is_one_graph_that_never_recompiles(tmp_path, recipe, overrides, graphs):
    summary, count = driving.compiled_run(tmp_path, *overrides.split(), recipe=recipe)
    assert count == graphs + 1 and summary["updates"] > 10


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("dqn", "env.id=tests.toy_envs:Locked-v0 bonus=noveld"),
        ("representations", "env=gym env.id=tests.toy_envs:Locked-v0 encoder=wmse probe.frames=0"),
        ("multitask_dqn", "env=atari env.id=[Pong,Freeway] score.every=1e4"),
    ],
)
@pytest.mark.slow_except(recipe="dqn")
def test_a_simulator_that_cannot_be_saved_restarts_its_episodes(
    tmp_path, recipe, overrides, capsys
):
    with killed_at(250):
        driving.run(tmp_path, *overrides.split(), recipe=recipe)
    assert driving.resume(tmp_path, recipe=recipe)["frames"] == 384
    assert "their episodes restart" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("dqn", "env.id=Pendulum-v1", "continuous actions: DQN needs"),
        ("dqn", "learner.n_step=40", "replay.warmup_frames=128 is too small"),
        ("dqn", "network.hidden_sizes=[0]", "network.hidden_sizes: Widths must be positive"),
        ("curl_dqn", "env=gym", r"has no image of 36 pixels a side"),
        ("multitask_dqn", "env.id=[CartPole-v1,tests.toy_envs:Pixels-v0]", r"\[4\].*\[3, 40, 40\]"),
        ("multitask_dqn", "learner.gamma=[0.9,0.9]", "has 2 values, but env.id has 3 tasks"),
        ("multitask_dqn", "learner.gamma=[0.9,2,0.9]", "each must be at most 1"),
        ("multitask_dqn", "env.id=[]", "must be some text"),
        ("multitask_dqn", "env.id=[Acrobot-v1,Acrobot-v1]", "names a task twice"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, recipe, overrides, message):
    with pytest.raises(SettingError, match=message):
        driving.run(tmp_path / "run", *overrides.split(), recipe=recipe)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "target"), [("dqn", 475), ("curl_dqn", 0.9)])
def test_the_default_run_learns(tmp_path, recipe, target):
    assert driving.run(tmp_path, recipe=recipe, preset="default")["eval_return_mean"] >= target
