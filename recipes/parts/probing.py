"""The representations recipe's last stage: the probe, and the picture of an episode."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_explore.envs import RAM_LABELS
from trl_explore.functional.nested import tensors_in
from trl_explore.recipes.configs.representations.schema import RepresentationsConfig as Config
from trl_explore.recipes.parts.envs import make_env
from trl_explore.recipes.parts.errors import as_setting_error
from trl_explore.recipes.parts.setup import seed_everything
from trl_explore.runs import SettingError, linear_probe, regression_probe, say
from trl_explore.runs.plots import save_embedding_path
from trl_explore.transforms.networks import embed_fixed

_MOST_STEPS_DRAWN = 1000

# For each category and variable, a RAM address or a key of `info`.
Sources = dict[tuple[str, str], int | str]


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
        with closing(make_env(cfg, env.device, ram=True, quiet=True)) as trial:
            next(_play(trial))
            _read_labels(trial, sources)
    return sources if cfg.probe.frames else {}


def _read_labels(env: EnvBase, sources: Sources) -> dict[tuple[str, str], Tensor]:
    info, labels = getattr(env, "info", {}), {}
    for variable, source in sources.items():
        values = np.asarray(info["ram"][:, source] if isinstance(source, int) else info.get(source))
        is_whole = values.ndim == 1 and values.dtype.kind in "biu"
        if not (is_whole and np.all(info.get(f"_{source}", True))):
            offered = [key for key in info if not key.startswith("_")]
            raise SettingError(
                f"probe.labels: the env's info must hold one integer {source!r} after each step. "
                f"Its keys are {offered}."
            )
        labels[variable] = torch.tensor(values.astype(np.int64))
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
    with closing(make_env(cfg, device, for_eval=True)) as env:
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
    with closing(make_env(cfg, device, ram=True, quiet=True)) as env:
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
