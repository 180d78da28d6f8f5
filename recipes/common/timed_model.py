"""The world model of the two latent-ODE recipes: its env, its data, its fit and its scores."""

import copy
from pathlib import Path
from typing import Any, cast

import torch
from tensordict import TensorDict
from torchrl.data import Unbounded
from torchrl.envs import EnvBase, TensorDictPrimer

from trl_explore import modules
from trl_explore.data import Trajectories
from trl_explore.modules import StateEncoder, TimedModel
from trl_explore.modules.ode.models import FlowingModel
from trl_explore.modules.specs import entries_of, is_image_spec, name_of
from trl_explore.objectives import TimedModelLoss, timed_open_loop
from trl_explore.recipes.common.agent import BaseAgent, refuse_action_masks
from trl_explore.recipes.common.envs import Role
from trl_explore.recipes.common.settings import (
    as_setting_error,
)
from trl_explore.recipes.common.timed_config import MODELS
from trl_explore.recipes.common.timed_config import TimedConfig as Config
from trl_explore.recipes.common.training import Training
from trl_explore.runs import Accelerator, Fitting, SettingError, say
from trl_explore.runs.files import as_path, replacing
from trl_explore.runs.fitting import StepLog
from trl_explore.runs.plots import save_predictions
from trl_explore.runs.states import seed_everything
from trl_explore.transforms import LatentTracker
from trl_explore.transforms.keys import ELAPSED_KEY

_SHARED_KEYS = ("latent_size", "encoder_size", "head_size", "timer", "predict", "time_unit")
_FLOW_KEYS = ("field_size", "solver", "tolerance", "max_steps", "steps")
_SOLVERS_MAY_DIFFER_BY = 1e-2
_OUTCOME_SIZE = 64


class TimedAgent(BaseAgent):
    """Any world model, and a Q-network or else an actor and a critic."""

    model: TimedModel
    actor: modules.DeterministicPolicy

    @classmethod
    def make_env(cls, cfg: Config, device: torch.device, role: Role = "learner") -> EnvBase:
        # Rules and saved trajectories are in the env's units, so the networks rescale actions.
        env = cfg.env.build(cfg, device, role, timed=True, join=True, rescale_actions=False)
        refuse_action_masks(cfg, env, "this recipe")
        for path, spec in entries_of(env.full_observation_spec_unbatched["observation"]).items():
            if len(spec.shape) != 1 and (not path or is_image_spec(spec)):
                advice = f" Leave {name_of(path)!r} out with env.observation_keys." if path else ""
                raise SettingError(
                    f"{cfg.env.as_typed} observes {list(spec.shape)}: this recipe takes "
                    f"vectors.{advice}"
                )
        if ELAPSED_KEY not in env.observation_spec.keys():  # noqa: SIM118
            gaps = {ELAPSED_KEY: Unbounded(1, device=device)}
            env = env.append_transform(TensorDictPrimer(gaps, default_value=1.0, expand_specs=True))
        return env

    def attach(self, env: EnvBase) -> EnvBase:
        return env.append_transform(LatentTracker(self.model)) if "model" in self else env


def rules_of(
    cfg: Config, env: EnvBase, otherwise: str, model: TimedModel | None = None
) -> modules.Rules:
    if model is not None and model.outcomes is not None:
        return model.learned_rules()
    if env.rules is None:
        raise SettingError(
            f"{cfg.env.as_typed} has no `rules` attribute, from which imagined steps take their "
            f"reward: give it a trl_explore.modules.Rules, or use model.learn_rules=true, "
            f"{otherwise}."
        )
    seen, action = env.observation_spec["observation"].zero(), env.action_spec.zero()
    outputs = (
        env.rules.reward(seen, action, seen, seen.new_ones(len(seen))),
        env.rules.terminal(seen),
    )
    for name, output in zip(("reward", "terminal"), outputs, strict=True):
        if getattr(output, "shape", None) != seen.shape[:1]:
            raise SettingError(
                f"rules.{name} must give a tensor of shape [{len(seen)}] for {len(seen)} steps, "
                f"but gave {list(output.shape) if torch.is_tensor(output) else output!r}."
            )
    return env.rules


def make_model(cfg: Config, env: EnvBase) -> TimedModel:
    kind = MODELS[cfg.model.name]
    keys = (*_SHARED_KEYS, *(_FLOW_KEYS if issubclass(kind, FlowingModel) else ()))
    options = {key: getattr(cfg.model, key) for key in keys}
    if env.rules is None:
        options["timer"] = "uniform"
        if cfg.model.learn_rules:
            options |= {"timer": modules.EmpiricalTimer(), "outcome_size": _OUTCOME_SIZE}
    model = kind.from_env(env, **options)
    model.actions.rescale = getattr(cfg.env, "rescale_actions", False)
    return model


def make_fitting(cfg: Config, model: TimedModel, accelerator: Accelerator) -> Fitting:
    keys = {key: x for key, x in vars(cfg.fit).items() if key != "first_patience"}
    own = {x: keys.pop(x) for x in ("sampling_rate", "least_told", "kl_weight", "timer_weight")}
    return Fitting(TimedModelLoss(model, **own), accelerator=accelerator, **keys)


def make_log(cfg: Config, run: Training, env: EnvBase) -> StepLog:
    """Return a log that begins with the episodes of ``data.load``."""
    if cfg.data.load is None or run.has_checkpoint:
        return StepLog()
    with as_setting_error(f"data.load={cfg.data.load}"):
        path = as_path(cfg.data.load)
        path = path / "trajectories.pt" if path.is_dir() else path
        if not path.is_file():
            raise ValueError(f"There is no file {path}.")
        loaded = Trajectories.load(path)
        loaded.check_fits(
            env.full_observation_spec_unbatched["observation"], env.action_spec_unbatched
        )
    # With the seed of the run that made them, these same episodes would be collected again.
    seed_everything(seed := cfg.seed + len(loaded.steps))
    env.set_seed(seed)
    return StepLog(loaded)


def episodes_in(log: StepLog) -> Trajectories:
    with as_setting_error("The env's steps cannot be learned from"):
        return log.trajectories()


def split(cfg: Config, log: StepLog) -> tuple[Trajectories, Trajectories, Trajectories]:
    data = episodes_in(log)
    with as_setting_error("Too little data; raise total_frames or env.num_envs"):
        return data.split(cfg.data.hold_out_every, by="episode" if len(data) >= 3 else "time")


def standardize(cfg: Config, networks: TimedAgent, loaded: list[str], log: StepLog) -> None:
    """Apply ``model.standardize`` to each network that did not come from another run."""
    steps = episodes_in(log).steps
    seen, after = steps["observation"], steps["next", "observation"]
    if "model" in networks and "model" not in loaded:
        model, gaps = networks.model, steps["next", "elapsed"]
        model.standardize_time(gaps)
        if model.outcomes is not None:
            if (reward := steps.get(("next", "reward"), None)) is None:
                raise SettingError(f"data.load={cfg.data.load} has no rewards to learn from.")
            model.outcomes.standardize_on(seen, after, gaps[:, 0], reward[:, 0])
    for name, network in networks.items():
        if cfg.model.standardize and name not in loaded:
            if isinstance(network, TimedModel):
                network.standardize_on(seen, after)
            else:
                cast(StateEncoder, network.encoder).standardize_on(seen)


def begin_fit(cfg: Config, fitting: Fitting, log: StepLog) -> Trajectories:
    """Hand the episodes so far to ``fitting``, and return those that it trains on."""
    training, validation, _ = split(cfg, log)
    if isinstance(timer := fitting.model.timer, modules.EmpiricalTimer):
        timer.fit_to(training.steps["next", "elapsed"])
    with as_setting_error("env"):
        fitting.begin(training, validation)
    return training


def refit(cfg: Config, run: Training, fitting: Fitting, log: StepLog, every: int) -> None:
    """Fit the model at the warm-up's end, and then once in ``every`` frames."""
    warmup = cfg.replay.warmup_frames
    if run.just_passed(warmup) or (run.frames > warmup and run.just_passed_every(every)):
        if cfg.fit.first_patience:
            refits = 0 if run.just_passed(warmup) else run.frames // every - warmup // every
            fitting.patience = max(cfg.fit.first_patience - refits, cfg.fit.patience or 1)
        fitting.restart()
        begin_fit(cfg, fitting, log)
        run.log(TensorDict(model_validation_mse=fitting.finish()))
        run.updates += fitting.done


def assess(
    cfg: Config, model: TimedModel | None, log: StepLog, length: int, folder: Path
) -> dict[str, float]:
    """Save the trajectories. Score and draw the model on test pieces of ``length`` decisions."""
    with replacing(folder / "trajectories.pt") as file:
        episodes_in(log).save(file)
    if model is None:
        return {}
    pieces = split(cfg, log)[2].pieces(length).to(model.decoder.weight.device)
    error, predictions = timed_open_loop(model, pieces)
    save_predictions(folder / "predictions.png", pieces, predictions)
    figures = {"model_test_mse": error.item()}
    say(f"The model's open-loop error on the test episodes is {error:.4g}.")
    if isinstance(model, FlowingModel) and model.flow.solver == "fixed":
        figures["solver_difference"] = difference = solver_difference(model, pieces)
        if not difference <= _SOLVERS_MAY_DIFFER_BY:
            say(
                f"With torchode in place of the fixed steps, the predictions move by "
                f"{difference:.2g}, so this model is not a solved ODE: raise model.steps."
            )
    return figures


def solver_difference(model: FlowingModel, pieces: Any) -> float:
    """Return how far a tight torchode solve moves the open-loop predictions, at the most."""
    tight = copy.deepcopy(model)
    tight.flow.solver, tight.flow.tolerance = "adaptive", 1e-6
    paths = [timed_open_loop(twin, pieces)[1] for twin in (model, tight)]
    return ((paths[0] - paths[1]) / model.seen.std)[pieces["collector", "mask"]].abs().max().item()
