"""Every value of `preset=paper`, with its source, and the networks that those values make."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

from trl_explore.modules import ConvEncoder
from trl_explore.recipes.cli import composing
from trl_explore.recipes.cli.arguments import flattened
from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.cli.scripts import recipe_named
from trl_explore.recipes.common import Training
from trl_explore.recipes.common.settings import groups_of, value_at
from trl_explore.runs import Optimizer

NATURE_CNN = [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
RAW_UNITS = {"env": dict(normalize_observations=False, normalize_rewards=False)}

# fmt: off
# By a recipe and its overrides: the values, each group under its source. "Ours" marks what the
# authors have no value for, or what the recipe's page lists as a departure.
PUBLISHED = {
    "r2d2_curiosity": {
        "github.com/htdt/lwm: pol/default.yaml, predictor.py, dqn/ and eval.py": {
            "total_frames": 1_000_000,
            "env": dict(name="labyrinth", num_envs=8, max_steps=1000),
            "eval": dict(episodes=128, epsilon=0.01, max_steps=1000),
            "actor": dict(epsilon=0.01, steps_per_turn=4),
            "network": dict(input_size=32, hidden_size=128, head_size=128),
            "replay": dict(capacity=100_000, warmup_frames=10_000, burn_in=16, unroll=32,
                batch_size=32, alpha=0),
            "learner": dict(frames_per_update=32, gamma=0.99, n_step=1, start_state="initial",
                rescale=True, tau=0.05, lr=5e-4, final_lr_factor=1, optimizer_eps=1e-3,
                max_grad_norm=40),
            "bonus": dict(name="lwm", scale=1, clip=None, momentum=0.99, decay_frames=0,
                input_size=32, hidden_size=128, prediction="sigmoid", lr=5e-4, optimizer_eps=1e-8,
                max_grad_norm=None, whole_windows=True, sum_over_time=False,
                pretrain_updates=1000, pretrain_batch_size=64, pretrain_length=100),
        },
    },
    "r2d2_curiosity env=atari env.id=MontezumaRevenge": {
        "github.com/htdt/lwm: atari/default.yaml, train.py, atari.py, eval.py, dqn/ and repre/": {
            "total_frames": 12_500_000,
            "env": dict(num_envs=128, max_steps=10_000, frame_stack=1, episodic_life=True,
                sticky_actions=0, noops=30, clip_reward=None),
            "eval": dict(episodes=128, epsilon=0.001),
            "actor": dict(epsilon=None, ladder_base=0.4, ladder_spread=7, steps_per_turn=1),
            "network": dict(layers=NATURE_CNN, input_size=512, hidden_size=512, head_size=512,
                standardize=False, signed_pixels=True),
            "replay": dict(capacity=1_000_000, warmup_frames=400_000, burn_in=40, unroll=80,
                batch_size=16, alpha=0.9, beta=0.6),
            "learner": dict(frames_per_update=128, gamma=0.99, n_step=5, start_state="stored",
                tau=0.005, lr=1e-4, final_lr_factor=1, optimizer_eps=1e-3, max_grad_norm=40),
            "bonus": dict(scale=1, clip=10, momentum=0.999, input_size=128, hidden_size=256,
                prediction="real", lr=5e-4, optimizer_eps=1e-8, max_grad_norm=None,
                whole_windows=True, sum_over_time=True, pretrain_updates=5000,
                pretrain_batch_size=16, pretrain_length=100),
            "encoder": dict(layers=NATURE_CNN, size=32, standardize=False, batch_size=256,
                max_gap=2, max_shift=None, colour_jitter=0, lr=5e-4, optimizer_eps=1e-8,
                max_grad_norm=None, update_every=1, pretrain_updates=10_000),
        },
        "ours": {"encoder": dict(ridge=1e-4)},
    },
    "r2d2_curiosity env=atari encoder=cpc": {
        "github.com/htdt/lwm: atari/repre/cpc.py": {
            "encoder": dict(batch_size=32 * 32, length=32, context_size=512, temperature=None),
        },
        "ours": {"env": dict(id="Freeway"), "bonus": dict(scale=0.01)},
    },
    "ppo_bonus": {
        "github.com/flowersteam/social-ai: run_SAI_final_case_studies.txt, scripts/train.py": {
            "total_frames": 50_000_000,
            "env": dict(num_envs=64, stagger=False, max_steps=None),
            "actor": dict(steps_per_turn=40),
            "network": dict(hidden_size=2048, input_size=128, head_size=64, standardize=False,
                presence=False, layer_norm=False, local_contrast=False),
            "learner": dict(chunk_steps=5, minibatches=64 * 40 // 640, epochs=4, gamma=0.99,
                lmbda=0.99, extrinsic_weight=1, clip_total=1, value_heads=1, clip_epsilon=0.2,
                clip_value=0.2, entropy_coeff=1e-5, critic_coeff=0.5, normalize_advantage=False,
                lr=1e-4, final_lr_factor=1, optimizer_eps=1e-5, max_grad_norm=0.5),
            "bonus": dict(name="count", counted="cells", coefficient=2 / 40, exponent=50, tanh=0.6,
                lifelong=False, scale=1, normalizer="none", clip=None, decay_frames=0),
        },
    },
    "ppo_bonus env=social": {
        "github.com/flowersteam/social-ai: run_SAI_final_case_studies.txt": {
            "bonus": dict(counted="utterance", coefficient=10 / 40, scale=1),
        },
    },
    "ppo_bonus bonus=ride": {
        "github.com/flowersteam/social-ai: scripts/train.py, for RIDE and RND": {
            "bonus": dict(scale=0.1, forward_weight=10, inverse_weight=0.1, lr=1e-4,
                max_grad_norm=40, hidden_size=256, embedding_size=128, error="norm", whiten=False),
        },
        "ours": {"bonus": dict(optimizer_eps=1e-8), "encoder": dict(size=128)},
    },
    "ppo_bonus env=social bonus=influence": {
        "github.com/flowersteam/social-ai: scripts/train.py": {
            "learner": dict(bonus_share=1),
            "bonus": dict(scale=0.1, hidden_size=128, balance_classes=False, lr=1e-4,
                optimizer_eps=1e-5, max_grad_norm=0.5),
        },
    },
    "dqn": {
        "github.com/google-deepmind/dqn_zoo: dqn_zoo/prioritized/run_atari.py": {
            "total_frames": 50_000_000,
            "env": dict(name="atari", id="Pong", num_envs=1, frame_stack=4, clip_reward=1,
                episodic_life=True, sticky_actions=0, noops=30, max_steps=None),
            "eval": dict(epsilon=0.01),
            "network": dict(layers=NATURE_CNN, hidden_sizes=[512], standardize=False),
            "actor": dict(epsilon_start=1, epsilon_end=0.01, decay_frames=1_000_000,
                steps_per_turn=4),
            "replay": dict(capacity=1_000_000, warmup_frames=50_000, batch_size=32, alpha=0.6,
                beta=0.4, final_beta=1, new_priority="max", draw_together=1),
            "learner": dict(frames_per_update=4, gamma=0.99, n_step=1, double=True,
                distance="huber", target_every=120_000 // 16, tau=1, optimizer="rmsprop_centered",
                lr=0.00025 / 4, final_lr_factor=1, optimizer_eps=0.01**0.5 / 32 / 4,
                max_grad_norm=None),
        },
    },
    "curl_dqn": {
        "the CURL-with-DQN code that the preset describes": {
            "total_frames": 50_000_000,
            "variant": "reference",
            "env": dict(name="atari", num_envs=5),
            "network": dict(layers=NATURE_CNN, max_pool=True, hidden_sizes=[512],
                standardize=False),
            "actor": dict(epsilon_start=0.5, epsilon_end=0.05, decay_frames=1_000_000,
                steps_per_turn=1),
            "replay": dict(capacity=500_000, warmup_frames=10_000, batch_size=32, alpha=0),
            "learner": dict(frames_per_update=5, gamma=0.99, n_step=1, double=False,
                distance="squared", target_every=500, optimizer="adam", lr=1e-4,
                final_lr_factor=0, optimizer_eps=1e-5, max_grad_norm=None),
            "curl": dict(lr=1e-4, optimizer_eps=1e-5, max_grad_norm=None),
        },
        "ours": {
            "env": dict(id="Pong", frame_stack=4, clip_reward=1),
            "curl": dict(temperature=0.1, key_update_rate=0.05),
        },
    },
    "multitask_dqn": {
        "github.com/carloderamo/shared: dqn/run_gym.py": RAW_UNITS | {
            "total_frames": 3 * 50_000,
            "eval": dict(epsilon=0),
            "network": dict(input_size=80, shared_sizes=[80, 80], activation="sigmoid"),
            "actor": dict(epsilon_start=1, epsilon_end=0.01, decay_frames=5000, steps_per_turn=1),
            "replay": dict(capacity=5000, warmup_frames=100, batch_size=100, alpha=0),
            "learner": dict(frames_per_update=1, gamma=0.99, n_step=1, double=False,
                distance="huber", target_every=100, optimizer="adam", lr=1e-3, optimizer_eps=1e-8),
            "score": dict(every=3 * 1000, discounted=True),
        },
        "ours": {"env": dict(max_steps=1000), "eval": dict(episodes=48)},
    },
    "multitask_dqn env=atari": {
        "github.com/carloderamo/shared: dqn/run_atari.py": {
            "total_frames": 3 * 50_000_000,
            "env": dict(num_envs=1, frame_stack=4, clip_reward=1, episodic_life=True, noops=30),
            "eval": dict(epsilon=0.05),
            "network": dict(layers=NATURE_CNN, shared_sizes=512),
            "actor": dict(epsilon_start=1, epsilon_end=0.1, decay_frames=1_000_000),
            "replay": dict(capacity=500_000, warmup_frames=50_000, batch_size=32, alpha=0),
            "learner": dict(frames_per_update=4, double=False, target_every=10_000 // 4,
                optimizer="adam", lr=2.5e-4, optimizer_eps=1e-8),
            "score": dict(every=3 * 250_000, discounted=False),
        },
    },
    "sac_bonus": {
        "Sukhija et al. 2025, arXiv:2412.12098: MaxInfoSacLearner and its DM Control example": {
            "env": dict(name="dmc", num_envs=1, action_repeat=2),
            "actor": dict(steps_per_turn=1),
            "network": dict(hidden_sizes=[256, 256], critics=2),
            "replay": dict(capacity=1_000_000, warmup_frames=500, batch_size=256),
            "learner": dict(frames_per_update=1, gamma=0.99, lr=3e-4, final_lr_factor=1, tau=0.005,
                temperature=1, temperature_lr=3e-4, target_entropy=-1),
            "bonus": dict(name="maxinfo", members=5, hidden_size=256, scale=1, clip=None,
                momentum=1, lr=3e-4, optimizer_eps=1e-8, max_grad_norm=None),
        },
        "ours": {"total_frames": 500_000},
    },
    "sac_bonus env=gym": {
        "Sukhija et al. 2025, arXiv:2412.12098": RAW_UNITS,
        "ours": {"env": dict(id="MountainCarContinuous-v0")},
    },
    "curious_dreamer": {
        "github.com/AutonomousAgentsLab/cr-dv3: dreamerv3/configs.yaml, defaults and crafter": {
            "total_frames": 1_000_000,
            "behaviour": "greedy",
            "env": dict(name="crafter", num_envs=1),
            "actor": dict(steps_per_turn=1),
            "model": dict(belief=4096, units=1024, layers=5, depth=96, variables=32, classes=32,
                bins=255, actor_scale=1, standardize=False),
            "replay": dict(name="curious", capacity=1_000_000, warmup_frames=1024 + 64,
                batch_size=16, length=64, count_weight=1e4, count_decay=0.7, loss_exponent=0.7,
                loss_eps=0.01, unseen=1e5),
            "learner": dict(train_ratio=512, model_lr=1e-4, actor_lr=3e-5, critic_lr=3e-5,
                final_lr_factor=1, observation_weight=1, dynamics_weight=0.5,
                representation_weight=0.1, free_nats=1, horizon=15, imagine_every=1,
                gamma=1 - 1 / 333, lmbda=0.95, entropy_coeff=3e-4, tau=0.02, continues="mode",
                gradient="auto"),
            "explore": dict(reward_weight=1, disagreement_weight=0.1, members=8, lr=1e-4),
        },
    },
    "curious_dreamer env=dmc": {
        "github.com/AutonomousAgentsLab/cr-dv3: dreamerv3/configs.yaml, dmc_proprio": {
            "env": dict(num_envs=4, action_repeat=2),
            "model": dict(belief=512, units=512, layers=2, depth=32),
            "learner": dict(train_ratio=512, imagine_every=1),
        },
        "Hafner et al. 2023, arXiv:2301.04104": {"total_frames": 500_000 // 2},
    },
    "curious_dreamer env=dmc model=xl": {"ours": {"model": dict(belief=4096)}},
    "curious_dreamer env=atari": {
        "github.com/AutonomousAgentsLab/cr-dv3: dreamerv3/configs.yaml, atari": {
            "total_frames": 55_000_000,
            "env": dict(id="Pong", num_envs=8, episodic_life=False, sticky_actions=0.25, noops=0,
                max_steps=None),
            "model": dict(belief=4096),
            "learner": dict(train_ratio=64),
        },
    },
    "representations": {
        "github.com/mila-iqia/atari-representation-learning: atariari/methods/ and benchmark/": {
            "total_frames": 100_000,
            "env": dict(num_envs=8, full_size=True, frame_stack=1, episodic_life=True),
            "learner": dict(frames_per_update=64 / 100, final_lr_factor=1, optimizer_eps=1e-5,
                max_grad_norm=None),
            "encoder": dict(name="stdim", size=256, lr=3e-4, batch_size=64, max_gap=1,
                layers=[[32, 8, 4], [64, 4, 2], [128, 4, 2], [64, 3, 1]], standardize=False),
            "probe": dict(frames=50_000, min_entropy=0.6, drop_repeats=True, max_epochs=100),
        },
        "ours": {
            "env": dict(id="Pong"), "eval": dict(episodes=1), "replay": dict(warmup_frames=20_000),
        },
    },
    "representations env=labyrinth env.pixels=true encoder=wmse": {
        "ours": {"encoder": dict(size=32, colour_jitter=0.5, ridge=1e-4)},
    },
    "latent_ode": {
        "github.com/dtak/mbrl-smdp-ode: the README's HIV command, run.py and policy.py": {
            "env": dict(name="hiv", max_steps=50),
            "eval": dict(episodes=100, max_steps=50),
            "model": dict(solver="adaptive", tolerance=1e-3, latent_size=10, field_size=20,
                encoder_size=None, standardize=False),
            "fit": dict(updates=12_000, length=50, batch_size=32, lr=1e-3, final_lr_factor=1,
                weight_decay=1e-3, max_grad_norm=None, sampling_rate=0),
            "policy": dict(hidden_sizes=[256, 512], gamma=0.995, reward_scale=1,
                frames_per_update=1, batch_size=128, lr=5e-4, final_lr_factor=1, double=False),
            "replay": dict(capacity=100_000, alpha=0.6),
            "imagine": dict(schedule="after", frames=1500 * 50, num_envs=1, horizon=50,
                starts="reset"),
        },
        "ours": {
            "total_frames": 1200 * 50,
            "env": dict(num_envs=1200),
            "actor": dict(steps_per_turn=5),
            "policy": dict(tau=1 / (10 * 50), epsilon_share=0.008),
            "replay": dict(warmup_frames=1200),
        },
    },
    "latent_ode env=gym": {"ours": {"model": dict(time_unit=None, learn_rules=True)}},
    "latent_ode_mpc env.id=HalfCheetah": {
        "github.com/dtak/mbrl-smdp-ode: the README's HalfCheetah command, run.py and policy.py": {
            "total_frames": 15_000 + 80 * 5000,
            "env": dict(num_envs=1, max_steps=1000),
            "eval": dict(episodes=5, max_steps=1000, plan=False),
            "model": dict(solver="adaptive", tolerance=1e-5, latent_size=400, field_size=400,
                encoder_size=None, predict="state", standardize=True),
            "fit": dict(length=10, batch_size=128, lr=1e-3, final_lr_factor=1, weight_decay=1e-3,
                max_grad_norm=None, validate_every=None, first_patience=15, patience=3),
            "policy": dict(hidden_sizes=[64, 64], gamma=0.99, lr=1e-3, actor_lr=1e-4, tau=0.001,
                batch_size=128, frames_per_update=1, reward_scale=1, noise=0.1, max_grad_norm=None),
            "replay": dict(capacity=1_000_000, warmup_frames=15_000),
            "planner": dict(horizon=10, candidates=1000, elites=50, noise=0.1, refit_every=5000),
        },
        "ours": {"fit": dict(updates=200 * 270)},
    },
    "latent_ode_mpc": {
        "github.com/dtak/mbrl-smdp-ode: the Hopper checkpoint": {
            "model": dict(latent_size=128, field_size=128),
        },
    },
    "latent_ode_mpc env=gym": {"ours": {"model": dict(time_unit=None, learn_rules=True)}},
}
# fmt: on


@pytest.mark.parametrize("command", PUBLISHED)
def test_the_preset_has_the_published_values(command):
    recipe, *overrides = command.split()
    cfg = load_config(recipe, ["preset=paper", *overrides])
    for source, values in PUBLISHED[command].items():
        expected = dict(flattened(values))
        assert {key: value_at(cfg, key) for key in expected} == expected, source


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_preset_reads_no_env_file_and_sets_no_key_without_a_source(recipe, monkeypatch):
    files, read, script = set(), composing._read, recipe_named(recipe)
    monkeypatch.setattr(composing, "_read", lambda x, name: files.add(name) or read(x, name))
    for env in groups_of(script.config)["env"]:
        load_config(recipe, ["preset=paper", f"env={env}"])
    assert files == {f"{recipe}/preset/paper", "shared/paper"}

    def keys_in(name):
        return {key for _, values in composing._blocks(script, name) for key in values}

    tables = [
        x for name, own in PUBLISHED.items() if name.split()[0] == recipe for x in own.values()
    ]
    sourced = {key for values in tables for key, _ in flattened(values)}
    # These say which task is read, how it is read, and how often a run writes.
    others = {"env.id", "report_every", "checkpoint_every", *keys_in("shared/paper")}
    keys = {key for key in keys_in(f"{recipe}/preset/paper") if not key.endswith(".name")}
    assert keys - others - sourced == set()


def untrained(recipe, cfg):
    kind = recipe_named(recipe).agent
    return kind(cfg, kind.make_env(cfg, torch.device("cpu"), "evaluation"))


class Built(Exception):
    """Stops a recipe once it has made its networks and optimisers."""


@pytest.mark.parametrize(
    ("recipe", "overrides", "sections"),
    [
        ("r2d2_curiosity", "encoder=wmse", ["learner", "bonus", "encoder"]),
        ("ppo_bonus", "env=labyrinth bonus=rnd", ["learner", "bonus"]),
        ("dqn", "env=labyrinth bonus=rnd", ["learner", "bonus"]),
        ("curl_dqn", "network.max_pool=true", ["learner", "curl"]),
        ("sac_bonus", "", ["bonus"]),
    ],
)
def test_each_network_gets_its_own_optimiser_settings(recipe, overrides, sections, monkeypatch):
    def stop(*arguments, **options):
        raise Built

    made, make = [], Optimizer.__init__
    monkeypatch.setattr(
        Optimizer, "__init__", lambda x, *a, **k: made.append(x) or make(x, *a, **k)
    )
    monkeypatch.setattr(Training, "collecting", stop)
    own = {section: 2.0**place for place, section in enumerate(sections, 1)}
    keys = [f"{x}.{key}={own[x]}" for x in own for key in ("lr", "optimizer_eps", "max_grad_norm")]
    cfg = load_config(recipe, ["preset=smoke", "device=cpu", *overrides.split(), *keys])
    with contextlib.suppress(Built):
        recipe_named(recipe).train(cfg)
    groups = [group for optimizer in made for group in optimizer.inner.param_groups]
    found = [(x["lr"].item(), x["eps"], x["max_grad_norm"]) for x in groups]
    assert sorted(x for x in found if max(x[:2]) > 1) == [(x, x, x) for x in own.values()]


def test_r2d2s_pixels_are_scaled_as_the_authors_and_its_predictor_starts_from_zero():
    cfg = load_config("r2d2_curiosity", ["preset=paper", "env.pixels=true", "eval.episodes=1"])
    cfg.learner.start_state = "stored"  # As on Atari.
    networks = untrained("r2d2_curiosity", cfg)
    assert networks.bonus.start_state == "initial"
    for encoder in (networks.q_network.encoder, networks.bonus.encoder):
        encoder.convolutions, encoder.linear = torch.nn.Identity(), torch.nn.Identity()
        encoder.out_features = encoder.pixel_mean.numel()
        pixels = torch.tensor([0, 128, 255], dtype=torch.uint8)
        images = pixels.view(3, 1, 1, 1).expand(3, *encoder.shape)
        assert_close(encoder(images)[:, 0], pixels / 128 - 1)


@pytest.mark.parametrize("width", [None, 5])
def test_a_global_max_pool_gives_an_object_the_same_features_anywhere(width):
    encoder, images = ConvEncoder((1, 9, 9), width, [[4, 3, 1]]), torch.zeros(2, 1, 9, 9)
    encoder.end_in_max_pool()
    images[0, 0, 2, 2] = images[1, 0, 6, 5] = 1
    first, second = encoder(images)
    assert len(first) == encoder.out_features == (width or 4)
    assert_close(first, second)


def test_dreamers_actor_scale_multiplies_the_actors_first_outputs():
    outputs = []
    for scale in (0.01, 1.0):
        cfg = load_config("curious_dreamer", ["preset=smoke", f"model.actor_scale={scale}"])
        torch.manual_seed(0)
        networks = untrained("curious_dreamer", cfg)
        outputs.append(networks.task.actor(torch.ones(1, networks.world.sizes.state)))
    assert_close(100 * outputs[0], outputs[1])
