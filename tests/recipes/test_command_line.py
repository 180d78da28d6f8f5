import re
import subprocess
import sys

import pytest
import torch
import yaml

from tests.recipes.driving import R2D2, command, same_weights
from trl_explore.recipes import r2d2_curiosity
from trl_explore.recipes.cli.catalog import RECIPES

MINE = "# Größe\ntotal_frames: 1e6\nenv:\n  name: atari\n  id: Pong\n  max_steps: 1_000\n"


@pytest.fixture
def composed(cli, monkeypatch, tmp_path):
    """Return the config that a file and a command line give."""
    configs = []
    monkeypatch.setattr(r2d2_curiosity, "train", configs.append)

    def compose(content, *arguments, name="mine.yaml"):
        file = tmp_path / "my cönfigs" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        chosen = [] if "/" in name else ["--config-name", file.stem]
        status, said = cli(R2D2, "seed=7", "--config-dir", "my cönfigs", *chosen, *arguments)
        return configs.pop() if status == 0 else said

    return compose


@pytest.mark.parametrize(
    "content",
    [
        MINE,
        MINE.replace("\n", "\r\n"),
        MINE.encode("utf-8-sig"),
        MINE.encode("utf-16"),
        MINE.replace("1_000", "01000") + "replay:\n  # alpha: 0\n",
        "---\n" + MINE.replace("1e6", "1_000_000").replace("1_000\n", "1.0E+3"),
        "total_frames: '1000000'\nenv: atari\nenv.id: Pong\nenv.max_steps: 1e3",
        f"defaults: [{R2D2}, _self_]\n{MINE}",
        "defaults:\n- override env: atari\n" + MINE.replace("  name: atari\n", ""),
    ],
)
def test_a_users_file_means_the_same_however_it_is_saved(composed, content):
    cfg = composed(content, "learner.n_step=1e1")
    assert (cfg.total_frames, cfg.env.id, cfg.env.max_steps) == (10**6, "Pong", 1000)
    assert (cfg.seed, cfg.learner.n_step, cfg.learner.lr) == (7, 10, 5e-4)  # Atari's own rate.


def test_an_experiment_file_keeps_its_header_behind_a_byte_order_mark(composed):
    content = f"# @package _global_\r\n{MINE}".encode("utf-8-sig")
    assert composed(content, "+experiment=a", name="experiment/a.yml").env.id == "Pong"


def test_an_included_file_makes_choices_too_and_a_path_stays_text(composed):
    composed("preset: smoke\nbonus: {name: none}\nout: 2026_12_25", name="base.yaml")
    cfg = composed("defaults: [base, {env: gym}]", "encoder.name=random")
    assert (cfg.total_frames, cfg.bonus.name, cfg.env.id, cfg.out) == (
        400,
        "none",
        "CartPole-v1",
        "2026_12_25",
    )


def test_an_envs_arguments_arrive_as_typed_whatever_they_are_called(composed):
    typed = {"start_dir": "1", "load": "0.8", "prize": "1e3", "map": "~/données", "id": "'12'"}
    expected = {"start_dir": 1, "load": 0.8, "prize": 1000.0, "map": "~/données", "id": "12"}
    in_a_file = ", ".join(f"{key}: {value}" for key, value in typed.items())
    for config in (
        composed("env: gym", *(f"env.kwargs.{key}={value}" for key, value in typed.items())),
        composed(f"env: {{name: gym, kwargs: {{{in_a_file}}}}}"),
    ):
        assert not isinstance(config, str), config
        assert repr(config.env.kwargs) == repr(expected)


def test_a_file_can_hold_a_sweep(composed):
    content = "out: study\nhydra: {sweeper: {params: {learner.lr: '0.1,0.2'}}}"
    last = composed(content, "-m", "hydra/launcher=basic")
    assert (last.learner.lr, last.out) == (0.2, "study/1_learner.lr=0.2")


def test_a_runs_own_config_repeats_it(reference, cli, tmp_path):
    assert cli(R2D2, "--config-dir", reference, "--config-name", "config", "out=again")[0] == 0
    assert same_weights(reference, tmp_path / "again")


def test_a_file_can_raise_a_resumed_runs_total_but_not_change_its_method(composed, reference):
    resuming = (f"resume={reference}", "seed=0")
    assert composed("total_frames: 2e3", *resuming).total_frames == 2000
    assert "learner.lr=0.5 cannot apply" in composed("learner: {lr: 0.5}", *resuming)
    assert "bonus=none cannot apply" in composed("bonus: none", *resuming)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("env:\n\tsize: 5", "mine.yaml, line 2, is not valid YAML"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
        (MINE.encode("cp1252"), "save it as UTF-8"),
        ("", "must hold `key: value` lines"),
        ("env:\n  name:", "env=null is not known"),
        ("bonus: null", "bonus=null is not known: choose from"),
        ("- seed: 1", "must hold `key: value` lines"),
        ("learner:\n  gama: 0.9", "There is no key learner.gama. Did you mean learner.gamma?"),
        ("env: maze", "env=maze is not known"),
        ("env: {size: -3}", "env.size=-3 is not allowed"),
        ("learner: 3", "LearnerConfig"),
        ("resume: somewhere", "resume= belongs on the command line"),
    ],
)
def test_a_mistake_in_a_file_gets_one_message(composed, content, message):
    said = composed(content)
    assert message in said and said.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{R2D2} learner.gama=1", "There is no key learner.gama. Did you mean learner.gamma?"),
        (f"{R2D2} +colour=red", "There is no key colour."),
        (f"{R2D2} gamma=0.9", "Did you mean learner.gamma?"),
        (f"{R2D2} env.id=Pong", "env.id is a key of env=atari or gym"),
        (f"{R2D2} preset=fast", "preset=fast is not known: choose from default, paper, smoke."),
        (
            f"{R2D2} env=maze",
            "env=maze is not known: choose from labyrinth, atari, gym, torchrl, envpool",
        ),
        (f"{R2D2} env.size=-4", "env.size=-4 is not allowed"),
        (f"{R2D2} env.size=big", "env.size=big is not allowed"),
        (f"{R2D2} seed=0,1", "--multirun"),
        (f"{R2D2} smoke", "smoke cannot be read: write key=value"),
        (f"{R2D2} out=", "out= is not allowed"),
        (f"{R2D2} init_networks=bonus", "init_networks needs init_from"),
        (f"{R2D2} device=cuda:{torch.cuda.device_count()}", "names a GPU that torch cannot see"),
        (f"{R2D2} resume=gone", "gone is not a run folder: it does not exist."),
        (f"{R2D2} resume=.", "is not a run folder: it has no config.yaml."),
        (f"{R2D2} init_from=gone", "init_from=gone: gone is not a run folder"),
        (f"{R2D2} --config-dir gone", "gone' not found"),
        (f"{R2D2} --config-dir .", "No file in . was used"),
        (f"{R2D2} --config-name gone", "There is no config 'gone'"),
        (f"{R2D2} resume=~nobody_at_all/x", "does not exist"),
        (f"{R2D2} -m resume=a,b", "leave out --multirun"),
        ("evaluate gone", "gone is not a run folder"),
        ("report gone", "gone does not exist."),
        ("report .", ". holds no run."),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(cli, tmp_path, arguments, message):
    status, said = cli(*arguments.split())
    assert status == 1 and message in said and said.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_the_real_command_shows_no_traceback(tmp_path):
    result = command(R2D2, "env=maze", cwd=tmp_path)
    ours = re.sub(r".*TorchRL support for torch<.*\n.*\n", "", result.stderr)  # On an old torch.
    assert result.returncode == 1 and ours.count("\n") == 1


@pytest.mark.parametrize("name", ["my runs/première, 実験 (it's a=1)", "007"])
@pytest.mark.slow_except(name="my runs/première, 実験 (it's a=1)")
def test_paths_may_hold_anything(cli, tmp_path, name):
    assert cli(R2D2, "preset=smoke", f"out={name}")[0] == 0
    assert cli(R2D2, f"resume={name}", "total_frames=480")[0] == 0
    assert yaml.safe_load((tmp_path / name / "config.yaml").read_bytes())["out"] == name


def test_the_command_alone_lists_the_recipes_without_loading_torch():
    script = "import sys, trl_explore.recipes.cli as c; c.main(); assert 'torch' not in sys.modules"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert all(name.encode() in said for name in [*RECIPES, "evaluate", "report"])


@pytest.mark.parametrize("words", ["--version", "report --help", "evaluate -h", "export --help"])
def test_what_needs_no_torch_does_not_wait_for_it(words):
    script = (
        "import sys; sys.modules['torch'] = None; import trl_explore.recipes.cli as x; x.main()"
    )
    result = subprocess.run([sys.executable, "-c", script, *words.split()], capture_output=True)
    assert result.returncode == 0 and b"trl-explore " in result.stdout


@pytest.mark.parametrize(
    ("recipe", "key", "nearest"),
    [
        ("r2d2_curiosity", "learner.learning_rate", "learner.lr"),
        ("ppo_bonus", "learner.ent_coef", "learner.entropy_coeff"),
        ("dqn", "total_timesteps", "total_frames"),
        ("dqn", "gamma", "learner.gamma"),
        ("sac_bonus", "replay.batchsize", "replay.batch_size"),
        ("sac_bonus", "eval.evry", "eval.every"),
    ],
)
def test_a_misspelt_key_gets_its_nearest_match(cli, recipe, key, nearest):
    status, said = cli(recipe, f"{key}=1")
    assert status == 1 and f"Did you mean {nearest}?" in said
