"""The SAC recipe, and the keys that multiply and schedule bonuses in every recipe."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer, TensorStorage

from tests.recipes.driving import R2D2, killed_at, resume, rows, run, same_weights, weights
from trl_explore.recipes import load_agent
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.sac_bonus import FlatReplayState
from trl_explore.runs import SettingError
from trl_explore.transforms import MixRewards
from trl_explore.transforms.bonuses import BONUSES

SAC = "sac_bonus"
OWN = "tests.own_parts"


@pytest.mark.parametrize("bonus", [x for x, kind in BONUSES.items() if not kind.reads_policy])
@pytest.mark.slow_except(bonus="lwm")
def test_each_bonus_learns_from_single_steps_and_changes_the_policy(tmp_path, bonus):
    for scale in (0, 1):
        run(tmp_path / str(scale), f"bonus={bonus}", f"bonus.scale={scale}", recipe=SAC)
    without, with_it = (weights(tmp_path / x)["policy.head.0.weight"] for x in "01")
    assert not without.equal(with_it)
    last = rows(tmp_path / "1")[-1]
    assert all(float(last[name]) for name in BONUSES[bonus].loss_keys if name.startswith("loss_"))


def test_it_learns_to_aim(tmp_path):
    keys = ("env.id=tests.toy_envs:Drift-v0", "env.max_steps=20", "total_frames=3500", "bonus=none")
    keys += ("replay.warmup_frames=500", "network.hidden_sizes=[32]", "learner.frames_per_update=8")
    keys += ("learner.lr=0.01", "learner.gamma=0.5", "compile=false", "eval.max_steps=20")
    assert run(tmp_path, *keys, recipe=SAC, preset="default")["eval_return_mean"] > -3


def test_the_saved_critics_are_those_that_trained(tmp_path):
    for name, rate in (("still", 0), ("trained", 0.01)):
        run(tmp_path / name, f"learner.lr={rate}", recipe=SAC)
    still, trained = weights(tmp_path / "still"), weights(tmp_path / "trained")
    assert not any(x.equal(trained[key]) for key, x in still.items() if key.startswith("critics"))
    assert not trained["critics.0.head.0.weight"].equal(trained["critics.1.head.0.weight"])


@pytest.mark.parametrize(
    "keys",
    [
        f"network.encoder={OWN}:Small bonus={OWN}:Rebuild replay.memmap_dir=mapped",
        f"network.encoder={OWN}:Pretrained env.rescale_actions=false env.id=Pendulum-v1",
    ],
)
@pytest.mark.slow_except(keys="replay.memmap_dir=mapped")
def test_a_users_parts_train_and_resume_exactly(tmp_path, keys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(tmp_path / "whole", *keys.split(), recipe=SAC)
    with killed_at(300):
        run(tmp_path / "cut", *keys.split(), recipe=SAC)
    resume(tmp_path / "cut", recipe=SAC)
    assert same_weights(tmp_path / "whole", tmp_path / "cut")
    assert load_agent(tmp_path / "cut").env.rollout(2)["action"].isfinite().all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("env.id=CartPole-v1", "has discrete actions"),
        ("env.id=Pendulum-v1 env.wrappers=[gymnasium.wrappers:ClipAction]", r"not from \[-inf\]"),
        ("bonus.times=e3b", "never taken"),
        ("bonus=rnd bonus.times=rnd", "bonus.times=rnd is not allowed"),
        ("replay.capacity=8", "cannot hold one rollout"),
        ("replay.capacity=1e12", "replay.capacity needs"),
    ],
)
def test_what_cannot_work_is_refused_by_key(tmp_path, keys, message):
    with pytest.raises(SettingError, match=message):
        run(tmp_path, *keys.split(), recipe=SAC)


@pytest.mark.parametrize("recipe", [SAC, "ppo_bonus", "dqn", R2D2])
@pytest.mark.slow_except(recipe=["sac_bonus", "ppo_bonus"])
def test_times_multiplies_and_a_schedule_scales_the_product(tmp_path, recipe, monkeypatch):
    totals, stock = [], MixRewards._call

    def spy(mix, after):
        product = stock(mix, after)["intrinsic_reward"] * after["count_bonus"]
        task = mix.scales["0"](after["reward"]) if "0" in mix.scales else after["reward"]
        totals.append((after["total_reward"] - task - product).abs().max().item())
        assert (after["intrinsic_reward"] >= 0).all()
        return after

    monkeypatch.setattr(MixRewards, "_call", spy)
    keys = [
        "env=gym",
        "bonus=rnd",
        "bonus.times=count",
        "bonus.decay_frames=280",
        "report_every=32",
        *("bonus.fade_steps=0", "bonus.first_cost_weight=1"),
    ]
    run(tmp_path, *keys, recipe=recipe)
    assert len(totals) > 5 and max(totals) < 1e-5
    scaled = [float(row["bonus_scaled"]) for row in rows(tmp_path)]
    assert scaled[0] > 0 and scaled[-1] == 0 and float(rows(tmp_path)[-1]["count_bonus_scaled"]) > 0


def test_a_final_factor_without_a_schedule_is_called_out(capsys):
    load_config(SAC, ["bonus.final_scale_factor=0.5"])
    assert "bonus.final_scale_factor has no effect" in capsys.readouterr().err


def test_a_checkpoint_holds_the_filled_rows_of_replay_and_no_copy_is_made():
    columns = TensorDict(observation=torch.zeros(1000, 3), batch_size=[1000])
    (buffer := ReplayBuffer(storage=TensorStorage(columns))).empty()
    buffer.extend(TensorDict(observation=torch.ones(10, 3), batch_size=[10]))
    saved = FlatReplayState(buffer).state_dict()["steps"]["observation"]
    assert saved.data_ptr() == columns["observation"].data_ptr()
    assert saved.untyped_storage().nbytes() == 10 * 3 * 4 and saved.eq(1).all()
