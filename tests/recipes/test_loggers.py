import importlib.util

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.recipes.driving import R2D2, command, killed_at, resume, rows, run, same_weights
from trl_explore.runs import SettingError


def test_tensorboard_shows_each_row_once_across_a_resume(tmp_path, reference):
    with killed_at(320):
        run(tmp_path, "logger=tensorboard")
    resume(tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged = {event.step: event.value for event in events.Scalars("bonus_raw")}
    assert len(logged) == len(events.Scalars("bonus_raw"))
    written = {int(row["frames"]): float(row["bonus_raw"]) for row in rows(tmp_path)}
    assert logged == pytest.approx(written, rel=1e-5)
    assert [event.step for event in events.Scalars("eval_return")] == [400]
    assert same_weights(tmp_path, reference)


@pytest.mark.slow
def test_wandb_logs_offline_and_keeps_its_id_across_a_resume(tmp_path, reference, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "PROJECT": "our_lab"}
    settings |= {f"{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    folder = tmp_path / "run"
    result = command(R2D2, "preset=smoke", "device=cpu", "logger=wandb", f"out={folder}")
    assert result.returncode == 0, result.stderr
    assert same_weights(folder, reference)
    assert command(R2D2, f"resume={folder}", "total_frames=480").returncode == 0
    first, second = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    for name in (b"loss_q", b"episode_return", b"eval_return", b"frames_per_update", b"our_lab"):
        assert name in first.read_bytes()


def test_a_missing_extra_is_named_with_its_install_command(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "wandb" else find(n, *a)
    )
    with pytest.raises(SettingError, match="pip install wandb"):
        run(tmp_path / "run", "logger=wandb")
    assert not list(tmp_path.iterdir())
