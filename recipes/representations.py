"""Train a self-supervised encoder on random play, and probe it (Anand et al. 2019).

python recipes/representations.py                                 # ST-DIM on Pong
python recipes/representations.py encoder=random                  # its control
python recipes/representations.py env.id=Boxing encoder=cpc
python recipes/representations.py env.full_size=true              # 210x160 frames
"""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.envs import RAM_LABELS
from trl_explore.functional import tensors_in
from trl_explore.modules import CPCPredictor
from trl_explore.objectives import EncoderLoss
from trl_explore.recipes import launch
from trl_explore.recipes.common import (
    ENCODERS,
    USUAL_ENVS,
    BaseAgent,
    EncoderChoice,
    EncoderConfig,
    EnvConfig,
    RunConfig,
    StorageConfig,
    Training,
    TurnConfig,
    as_setting_error,
    by_name,
    choice,
    clipping_setting,
    count,
    env_choice,
    eps_setting,
    fraction,
    optimizer_keys,
    random_policy,
    section,
    setting,
    standardize_on_random_play,
)
from trl_explore.runs import (
    LeanCollector,
    Optimizer,
    Pace,
    SettingError,
    linear_probe,
    ramp,
    regression_probe,
    save_embedding_path,
    say,
    seed_everything,
)
from trl_explore.transforms import CPCTransform, EmbeddingTransform, EpisodeStarts, embed_fixed

_MOST_STEPS_DRAWN = 1000

# For each category and variable, a RAM address or a key of `info`.
Sources = dict[tuple[str, str], int | str]


@dataclass
class LearnerConfig:
    frames_per_update: float = setting(32, "steps collected for each update", above=0, main=True)
    final_lr_factor: float = fraction(0.0, "the learning rate decays linearly to this share")
    select_at: float = fraction(
        0.15, "iic: share of the updates after which the best head is chosen", only="encoder=iic"
    )
    optimizer_eps: float = eps_setting(1e-8)
    max_grad_norm: float | None = clipping_setting(40.0)


@dataclass
class ProbeConfig:
    frames: int = count(
        50_000, "number of fresh steps to probe on; 0: no probe", low=0, resumable=True, main=True
    )
    labels: Any = setting(
        None,
        "{category:{name:x}}, x being RAM addresses or a key of info; null: the game's own",
        resumable=True,
    )
    min_entropy: float = setting(
        0.6, "drop variables whose entropy is below this many nats", low=0, resumable=True
    )
    drop_repeats: bool = setting(
        True, "drop test frames that occur in other episodes, unless nearly all do", resumable=True
    )
    max_epochs: int = setting(
        30, "largest number of epochs for one classifier", low=1, resumable=True
    )


@dataclass
class Config(RunConfig):
    TUNED = "representations"

    env: EnvConfig = env_choice("atari", *USUAL_ENVS)
    encoder: EncoderConfig = choice("stdim", by_name(EncoderConfig, ENCODERS))
    network: EncoderChoice = section(EncoderChoice)
    replay: StorageConfig = section(StorageConfig)
    actor: TurnConfig = section(TurnConfig, steps_per_turn=16)
    learner: LearnerConfig = section(LearnerConfig)
    probe: ProbeConfig = section(ProbeConfig)

    @property
    def pace(self) -> Pace:
        return Pace(self.replay.warmup_frames, self.learner.frames_per_update)

    @property
    def sequence_length(self) -> int:
        return self.encoder.length if self.encoder.name == "cpc" else 1

    def check_together(self) -> None:
        super().check_together()
        self.encoder.check_together()
        self.replay.check_holds(self.sequence_length, "encoder.length", self.env.num_envs)
        self.replay.check_warms_up(self.total_frames)

    def unused_keys(self) -> dict[str, str]:
        replaced = ("size", "layers", "standardize") if self.network.encoder else ()
        return (
            super().unused_keys()
            | {"env.normalize_rewards": "this recipe learns from no reward"}
            | {f"encoder.{x}": "it is for network.encoder=null" for x in replaced}
        )


class Agent(BaseAgent):
    """The encoder, and its loss's heads under the method's name. It plays at random."""

    encoder: nn.Module
    cpc: nn.ModuleDict
    loss: EncoderLoss | None

    def __init__(self, cfg: Config, env: EnvBase) -> None:
        super().__init__(cfg, env)
        self.encoder = cfg.encoder.build(env, cfg.network.own_encoder(env))
        if cfg.encoder.standardize:
            standardize_on_random_play(self.encoder, env)
        select_after = round(cfg.learner.select_at * cfg.pace.updates_due(*[cfg.total_frames] * 2))
        loss = cfg.encoder.build_loss(env, self.encoder, select_after=select_after)
        self.update(cfg.encoder.heads_by_name(loss))
        vars(self)["loss"] = loss  # If assigned, `weights.pt` would hold the encoder twice.

    def evaluation_policy(self, env: EnvBase) -> TensorDictModuleBase:
        return random_policy(env)

    def attach(self, env: EnvBase) -> EnvBase:
        """The env then writes the embedding, and for CPC its context."""
        if "cpc" in self:
            predictor = cast(CPCPredictor, self.cpc["predictor"])
            return env.append_transform(CPCTransform(self.encoder, predictor))
        return env.append_transform(EmbeddingTransform(self.encoder))


def train(cfg: Config) -> dict[str, Any]:
    run, learner = Training(cfg), cfg.learner

    # The env, the encoder and its loss.
    env = Agent.make_env(cfg, run.device)
    labels = label_sources(cfg, env)
    run.adopt(agent := Agent(cfg, env))

    # The update and replay. `encoder=random` has neither.
    if (loss := agent.loss) is not None:
        loss.restart()  # The encoder may have been loaded since.
        optimizer = Optimizer({loss: cfg.encoder.lr}, **optimizer_keys(learner))
        update = run.accelerator.update(loss, optimizer, after=loss.after_update)
        buffer = cfg.replay.build(env, unroll=1, alpha=0, step_keys=["action"])
        run.track(optimizer=optimizer, replay=buffer)

    # The loop.
    env = env.append_transform(EpisodeStarts())  # Tells replay of episodes that a resume restarts.
    collector = LeanCollector(env, random_policy(env), cfg.actor.steps_per_turn, cfg.total_frames)
    units = run.units(gamma=0)
    with run.collecting(collector):
        for rollout in run.rollouts():
            units.update_observations(rollout)
            if loss is not None:
                buffer.extend(rollout)
                optimizer.decay(ramp(1, learner.final_lr_factor, run.fraction_done))
                for _ in range(cfg.pace.updates_due(buffer.write_count, rollout.numel())):
                    run.log(update(cfg.encoder.sample(buffer)))
                    run.updates += 1
        return run.finish(functools.partial(assess, cfg, labels, agent.encoder, run.device))


# The probe.


def label_sources(cfg: Config, env: EnvBase) -> Sources:
    """Return where the probe's labels come from, if anywhere. A mistake is refused here."""
    labels, is_atari = cfg.probe.labels, cfg.env.name == "atari"
    if labels is None:
        labels = RAM_LABELS.get(env.rom, {}) if is_atari else {}
    if not (isinstance(labels, Mapping) and all(isinstance(x, Mapping) for x in labels.values())):
        raise SettingError(
            f"probe.labels={labels} is not allowed: give variables by category, as in "
            "probe.labels={agent:{x:42,y:43}}."
        )
    sources: Sources = {}
    for category, variables in labels.items():
        for name, given in variables.items():
            for place, source in enumerate(given if isinstance(given, list) else [given]):
                is_address = is_atari and type(source) is int and 0 <= source < 128
                if not (is_address or isinstance(source, str)):
                    raise SettingError(
                        f"probe.labels.{category}.{name}={source} is not allowed: it must be a "
                        "key of the env's info, or on Atari a RAM address from 0 to 127."
                    )
                suffix = f"_{place}" if isinstance(given, list) else ""
                sources[str(category), f"{name}{suffix}"] = source
    if cfg.probe.labels is not None and sources:
        with closing(Agent.make_env(cfg, env.device, "probe")) as trial:
            next(_play(trial))
            _read_labels(trial, sources)
    return sources if cfg.probe.frames else {}


def _read_labels(env: EnvBase, sources: Sources) -> dict[tuple[str, str], Tensor]:
    said = env.said([x if isinstance(x, str) else "ram" for x in sources.values()])
    labels = {}
    for variable, source in sources.items():
        values = said["ram"][:, source, None] if isinstance(source, int) else said.get(source)
        if values is None or values.shape[1] != 1 or not values.equal(values.round()):
            raise SettingError(
                f"probe.labels: the env's info must hold one integer {source!r} after each step."
            )
        labels[variable] = values[:, 0].long()
    return labels


def _play(env: EnvBase) -> Iterator[TensorDictBase]:
    """Yield what follows each step of random play."""
    state = env.reset()
    while True:
        step = env.step(env.rand_action(state))
        yield step["next"]
        state = env.maybe_reset(env.step_mdp(step))


def assess(
    cfg: Config, sources: Sources, encoder: nn.Module, device: torch.device, folder: Path
) -> dict[str, Any]:
    """Draw an episode's path, and return the probe's scores."""
    # Every encoder of one seed meets the same frames, which none has trained on.
    seed_everything(int(np.random.SeedSequence([cfg.seed, 1]).generate_state(1)[0]))
    with closing(Agent.make_env(cfg, device, "evaluation")) as env:
        seen = []
        for after in _play(env):
            seen.append(after["observation"][0])
            if after["done"][0] or len(seen) == _MOST_STEPS_DRAWN:
                break
    frames, title = torch.stack(seen), f"An episode of random play, under {cfg.encoder.name}"
    embeddings = torch.cat([embed_fixed(encoder, part) for part in frames.split(100)])
    save_embedding_path(
        folder / "embedding.png", embeddings, max(tensors_in(frames), key=Tensor.numel), title
    )
    if not sources:
        return {}
    say(f"Probing on {cfg.probe.frames:,} fresh frames.")
    with closing(Agent.make_env(cfg, device, "probe")) as env:
        embeddings, labels, episodes, frame_ids = _labelled_play(cfg, env, sources, encoder)
    figures: dict[str, Any] = {}
    settings, noise = cfg.probe, torch.get_rng_state()
    seen_once = int((frame_ids.unique(return_counts=True)[1] == 1).sum())
    is_varied = 100 * seen_once >= len(frame_ids)
    if settings.drop_repeats and not is_varied:
        say("Over 99% of these frames recur, so the probe is tested on frames that it has seen.")
    for name in ("probe", "standardized_probe"):
        torch.set_rng_state(noise)  # The same split for both.
        with as_setting_error(
            "The encoder is saved, but with these probe.* settings the probe failed"
        ):
            result = linear_probe(
                embeddings,
                labels,
                episodes,
                frame_ids=frame_ids if settings.drop_repeats and is_varied else None,
                standardize=name != "probe",
                min_entropy=settings.min_entropy,
                max_epochs=settings.max_epochs,
            )
        scores = ", ".join(f"{category} {x:.2f}" for category, x in result.categories.items())
        print(f"{name}_f1 is {result.f1:.2f}: {scores}.")
        figures |= result.figures(name)
    torch.set_rng_state(noise)
    return figures | {"probe_r2": regression_probe(embeddings, labels, episodes)}


def _labelled_play(
    cfg: Config, env: EnvBase, sources: Sources, encoder: nn.Module
) -> tuple[Tensor, dict[str, dict[str, Tensor]], Tensor, Tensor]:
    """Return the arguments of the probe. Each frame is embedded and hashed, and not kept."""
    envs, columns = env.batch_size[0], defaultdict(list)
    episode, play = torch.arange(envs), _play(env)
    for _ in range(math.ceil(cfg.probe.frames / envs)):
        after = next(play)
        frames = after["observation"]
        rows = zip(*(entry.cpu().numpy() for entry in tensors_in(frames)), strict=True)
        digests = [hashlib.sha1(b"".join(x.tobytes() for x in row)).digest()[:7] for row in rows]
        step: dict[Any, Tensor] = {
            "embedding": embed_fixed(encoder, frames),
            "episode": episode,
            "frame": torch.tensor([int.from_bytes(digest) for digest in digests]),
        }
        for key, values in (step | _read_labels(env, sources)).items():
            columns[key].append(values)
        episode = episode + envs * after.get("game_over", after["done"]).flatten().cpu()
    joined = {key: torch.cat(parts) for key, parts in columns.items()}
    labels: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for category, name in sources:
        labels[category][name] = joined[category, name]
    return joined["embedding"], labels, joined["episode"], joined["frame"]


if __name__ == "__main__":
    launch(__name__)
