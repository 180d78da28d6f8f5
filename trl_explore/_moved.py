"""Module paths and names of earlier releases, which people's pickles and copied recipes still hold.

Paths are given without ``trl_explore.``.
"""

import functools
import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Each released module, and the modules that have its names now. Some of the paths are still in use.
MOVED = {
    "envs.acrobot": ["envs.tasks.acrobot"],
    "envs.atari": ["envs.adapters.atari"],
    "envs.catch": ["envs.tasks.catch"],
    "envs.changing": ["envs.tasks.changing"],
    "envs.consoles": ["envs.adapters.ale_consoles"],
    "envs.crafter": ["envs.adapters.crafter"],
    "envs.dm_control": ["envs.adapters.dm_control"],
    "envs.env_pool": ["envs.adapters.env_pool"],
    "envs.gym_pickling": ["envs.adapters.gym_pickling"],
    "envs.gym_spaces": ["envs.adapters.gym_spaces"],
    "envs.gym_vector": ["envs.adapters.gym_vector"],
    "envs.hiv": ["envs.tasks.hiv"],
    "envs.labyrinth": ["envs.tasks.labyrinth"],
    "envs.minigrid": ["envs.minigrid.env", "envs.minigrid.cells", "envs.minigrid.in_envpool"],
    "envs.mujoco": ["envs.adapters.mujoco"],
    "envs.pictures_apart": ["envs.adapters.split_images"],
    "envs.ram_labels": ["envs.adapters.ram_labels"],
    "envs.social": ["envs.tasks.social"],
    "envs.tensor_env": ["envs.tasks.tensor_env"],
    "envs.timed": ["envs.tasks.timed"],
    "envs.timed_gym": ["envs.adapters.timed_gym"],
    "envs.windy": ["envs.tasks.windy"],
    "modules.adaptive": ["modules.ode.adaptive"],
    "modules.dreamer_behaviour": ["modules.dreamer.behaviour"],
    "modules.dreamer_senses": ["modules.dreamer.observations"],
    "modules.dreamer_world": ["modules.dreamer.world_model"],
    "modules.flow": ["modules.ode.flow", "modules.ode.errors"],
    "modules.flow_loops": ["modules._kernels.runge_kutta", "modules._kernels.runge_kutta_torch"],
    "modules.looping": ["modules.scan", "runs.compile._traced.loops"],
    "modules.native": ["modules._kernels.cpp"],
    "modules.planning": ["modules.ode.planning"],
    "modules.rules": ["modules.ode.rules"],
    "modules.scan": ["modules.gru"],
    "modules.scan_kernel": ["modules._kernels.gru_cpp"],
    "modules.scan_loops": ["modules._kernels.gru_torch"],
    "modules.timed_model": ["modules.ode.base"],
    "modules.timed_models": ["modules.ode.models"],
    "modules.timers": ["modules.ode.timers"],
    "recipes.actor_parts": ["recipes.parts.actors"],
    "recipes.agents": ["recipes.cli.agents"],
    "recipes.bonus_parts": ["recipes.parts.bonuses"],
    "recipes.catalog": ["recipes.cli.catalog"],
    "recipes.configs.arguments": ["recipes.cli.arguments"],
    "recipes.configs.bonus": ["recipes.configs.shared.bonus", "transforms.bonuses"],
    "recipes.configs.collector": ["recipes.configs.shared.collector"],
    "recipes.configs.common": [
        "recipes.configs.shared.run",
        "recipes.configs.shared.network",
        "recipes.configs.shared.envs",
        "recipes.configs.shared.replay",
    ],
    "recipes.configs.curl": ["recipes.configs.curl_dqn.schema"],
    "recipes.configs.dqn": ["recipes.configs.shared.q_learning", "recipes.configs.dqn.schema"],
    "recipes.configs.dreamer": ["recipes.configs.curious_dreamer.schema"],
    "recipes.configs.encoder": ["recipes.configs.shared.encoder"],
    "recipes.configs.mistakes": ["recipes.cli.mistakes"],
    "recipes.configs.multitask": ["recipes.configs.multitask_dqn.schema"],
    "recipes.configs.ppo": ["recipes.configs.ppo_bonus.schema"],
    "recipes.configs.r2d2": ["recipes.configs.r2d2_curiosity.schema"],
    "recipes.configs.replay": ["recipes.configs.shared.replay"],
    "recipes.configs.representations": ["recipes.configs.representations.schema"],
    "recipes.configs.resume": ["recipes.cli.resume"],
    "recipes.configs.schema": ["recipes.cli.typed_config", "recipes.cli.help"],
    "recipes.configs.settings": ["recipes.configs.shared.settings"],
    "recipes.configs.timed": [
        "recipes.configs.shared.ode",
        "recipes.configs.latent_ode.schema",
        "recipes.configs.latent_ode_mpc.schema",
    ],
    "recipes.configs.user_files": ["recipes.cli.user_files"],
    "recipes.dqn_parts": ["recipes.parts.dqn"],
    "recipes.dreamer_parts": ["recipes.parts.dreamer"],
    "recipes.encoder_parts": ["recipes.parts.encoders"],
    "recipes.env_parts": ["recipes.parts.envs"],
    "recipes.launch": ["recipes.cli.launch"],
    "recipes.multitask_parts": ["recipes.parts.multitask"],
    "recipes.parts": [
        "recipes.parts.setup",
        "recipes.parts.errors",
        "recipes.parts.random_play",
        "recipes.parts.warm_start",
        "recipes.parts.replay",
    ],
    "recipes.ppo_parts": ["recipes.parts.ppo"],
    "recipes.probing": ["recipes.parts.probing"],
    "recipes.r2d2_encoder": ["recipes.parts.r2d2_encoder"],
    "recipes.r2d2_parts": ["recipes.parts.r2d2"],
    "recipes.sweeps": ["recipes.cli.sweeps"],
    "recipes.timed_parts": ["recipes.parts.ode_model"],
    "recipes.timed_policy": ["recipes.parts.ode_policy"],
    "recipes.tools": ["recipes.cli.tools"],
    "runs.compiling": ["runs.compile.accelerator", "runs.compile.inductor"],
    "runs.dreams": ["runs.plots.predictions"],
    "runs.embedding_path": ["runs.plots.embedding_path"],
    "runs.fitting": ["runs.fitting.loop"],
    "runs.graphs": ["runs.compile._traced.graphs"],
    "runs.inductor": ["runs.compile.inductor"],
    "runs.pictures": ["runs.plots.curves", "runs.plots.predictions", "runs.plots.episode"],
    "runs.probe": ["runs.probe.linear"],
    "runs.products": ["runs.compile._traced.products"],
    "runs.report.page": ["runs.report.formats"],
    "runs.resources": ["runs.devices"],
    "runs.route": ["runs.plots.maze"],
    "runs.step_log": ["runs.fitting.step_log"],
    "runs.tracing": ["runs.compile._traced.tracing"],
    "transforms.carried": ["transforms.bonuses.base"],
    "transforms.counts": ["transforms.bonuses.count"],
    "transforms.cpc": ["transforms.bonuses.cpc"],
    "transforms.disagreement": ["transforms.bonuses.disagreement"],
    "transforms.distillation": ["transforms.bonuses.rnd", "transforms.bonuses.noveld"],
    "transforms.dynamics": [
        "transforms.bonuses.icm",
        "transforms.bonuses.ride",
        "transforms.bonuses.e3b",
    ],
    "transforms.episodic": ["transforms.bonuses.episodic"],
    "transforms.influence": ["transforms.bonuses.influence"],
    "transforms.intrinsic": ["transforms.bonuses.base"],
    "transforms.latent_ode": ["transforms.bonuses.ode", "transforms.latent_tracker"],
    "transforms.on_batches": [
        "transforms.bonuses._on_batches",
        "transforms.bonuses.step",
        "transforms.bonuses.base",
    ],
    "transforms.on_env": ["transforms.bonuses._on_env", "transforms.bonuses.base"],
    "transforms.visits": ["transforms.bonuses.episodic"],
    "transforms.world_model": ["transforms.bonuses.lwm"],
}

# Each released name in those modules, and what took its place.
RENAMED = {
    "CarriesState": "IntrinsicReward",
    "Consoles": "ALEConsoles",
    "LearnsDynamics": "ICMReward",
    "Networks": "Any",
    "PictureSense": "ImageModel",
    "PicturesApart": "SplitImages",
    "ScoresBatches": "IntrinsicReward",
    "ScoresSteps": "IntrinsicReward",
    "Sense": "ObservationModel",
    "VectorSense": "VectorModel",
    "_DistilledReward": "RNDReward",
    "blame": "as_setting_error",
    "draw_batch": "sample_encoder_batch",
    "draw_dreams": "save_open_loop",
    "garbage_left_alone": "gc_paused",
    "learned_encoder_of_lwm": "self_supervised_encoder",
    "save_dreams": "save_predictions_gif",
}

_ROOT = "trl_explore."
_PARENTS = {path.rpartition(".")[0] for path in MOVED} - {"recipes"}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Give each released path a module, which looks a missing name up where it lives now."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        own = name.removeprefix(_ROOT)
        if own == name or not (own in MOVED or own in _PARENTS):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return ModuleSpec(name, self)
        spec.loader.create_module = self.create_module  # type: ignore[method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = functools.partial(_find, spec.name.removeprefix(_ROOT))
        return module

    def exec_module(self, module: ModuleType) -> None:
        """A path that has no file has nothing to run."""


def _find(path: str, name: str) -> Any:
    if f"{path}.{name}" in MOVED:
        return importlib.import_module(f"{_ROOT}{path}.{name}")
    homes = (importlib.import_module(_ROOT + home) for home in MOVED.get(path, ()))
    if name == "__all__" and sys.modules[_ROOT + path].__dict__.get("__file__") is None:
        return [x for home in homes for x in vars(home) if not x.startswith("_")]
    for home in () if name.startswith("__") else homes:
        if (now := RENAMED.get(name, name)) in vars(home):
            return vars(home)[now]
    raise AttributeError(f"module {_ROOT + path!r} has no attribute {name!r}")
