"""Bringing a run's parts back from its folder, and saying what could not be."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl_explore.runs.checkpoints import Checkpoints, Saved
from trl_explore.runs.errors import RunError, SettingError
from trl_explore.runs.files import writing
from trl_explore.runs.folder import read_config
from trl_explore.runs.progress import say


def restore(folder: Path, parts: Mapping[str, Any], total_frames: int) -> None:
    """Load the newest intact checkpoint into ``parts``. A refusal leaves the folder as it was."""
    checkpoints = Checkpoints(folder)
    saved = checkpoints.newest_intact()
    old_total, final = read_config(folder)[1]["total_frames"], folder / "weights.pt"
    if saved is None:
        # A run killed in its only save has its weights, and still has the folder for checkpoints.
        if (folder / "summary.json").exists() or (
            final.exists() and not checkpoints.folder.exists()
        ):
            raise RunError(
                f"{folder} is a finished run whose checkpoints are gone, so it cannot be resumed: "
                "start from its weights with init_from=."
            )
        say("The run had no checkpoint yet, so it begins again.")
    else:
        # A run ends on a whole iteration, which may be past its own total.
        if total_frames < min(saved.frames, old_total):
            raise SettingError(
                f"total_frames={total_frames} cannot apply: the run is at frame {saved.frames:,}."
            )
        left = "" if saved.frames < total_frames else " None are left: raise total_frames for more."
        say(f"Resuming after {saved.frames:,} frames.{left}")
        _load(saved, parts)
    checkpoints.tidy(saved)
    if final.exists() and total_frames != old_total:  # They are final no longer.
        with writing(final):
            final.replace(folder / f"weights_{old_total}.pt")


def _load(saved: Saved, parts: Mapping[str, Any]) -> None:
    for name, part in parts.items():
        if name == "replay" and name not in saved.states:
            say("The checkpoint has no replay, so learning pauses while the agent refills it.")
            continue
        try:
            part.load_state_dict(saved.states[name])
        except (KeyError, ValueError, RuntimeError) as error:
            raise RunError(
                f"The {name} in {saved.path} does not fit this run. Was config.yaml edited, or "
                f"has the script or the env changed? {' '.join(str(error).split())[:300]}"
            ) from error
    if parts["collector"].restarted:
        parts["run"].drop_unfinished_episodes()
        say("The simulators' state cannot be restored, so their episodes restart.")
