import os
import resource
import signal
import subprocess
import sys

import pytest

from tests.recipes.driving import (
    R2D2,
    ROOT,
    after_each_turn,
    contents,
    killed_at,
    resume,
    rows,
    run,
    same_weights,
)
from trl_explore.runs import Interrupted, RunError
from trl_explore.runs.checkpoints import Checkpoints

# The real command, which sends itself a signal from inside its second save.
SIGNALS_ITSELF = """
import os, sys
from trl_explore.data import SequenceReplayBuffer as Buffer
from trl_explore.recipes.cli import main
number, state_dict = int(sys.argv.pop(1)), Buffer.state_dict
def signalling(buffer):
    if buffer.write_count == 208:
        os.kill(os.getpid(), number)
    return state_dict(buffer)
Buffer.state_dict = signalling
main()
"""


def saved_frames(folder):
    return [int(path.name.split("-")[1]) for path in Checkpoints(folder).paths()]


@pytest.mark.parametrize(
    ("sent", "status", "saved"),
    [
        (signal.SIGTERM, 143, [224, 208]),
        (signal.SIGINT, 130, [224, 208]),
        (signal.SIGKILL, -9, [112]),
    ],
)
@pytest.mark.slow_except(sent=signal.SIGTERM)
def test_a_signal_in_mid_save_costs_nothing(tmp_path, reference, sent, status, saved, capsys):
    arguments = [R2D2, "preset=smoke", "device=cpu", f"out={tmp_path}", "checkpoint_every=100"]
    script = [sys.executable, "-c", SIGNALS_ITSELF, str(int(sent)), *arguments]
    result = subprocess.run(script, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.returncode == status and "Traceback" not in result.stderr
    assert saved_frames(tmp_path) == saved
    resume(tmp_path)
    if sent == signal.SIGKILL:
        assert "a save that was cut short" in capsys.readouterr().err
    else:
        assert f"Stopped by {sent.name}" in result.stderr and f"resume={tmp_path}" in result.stderr
    assert same_weights(tmp_path, reference) and rows(tmp_path) == rows(reference)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


def test_a_second_ctrl_c_quits_at_once_and_the_handlers_go_back(tmp_path):
    before = signal.getsignal(signal.SIGINT)

    def press_twice(run):
        for _ in range(2 if run.frames == 256 else 0):
            signal.raise_signal(signal.SIGINT)

    with after_each_turn(press_twice), pytest.raises(Interrupted, match="frame 208 is kept"):
        run(tmp_path)
    assert signal.getsignal(signal.SIGINT) is before


def test_ctrl_c_still_saves_when_it_has_closed_the_pipe_to_the_log(tmp_path, monkeypatch):
    def broken(text):
        raise BrokenPipeError

    def press(run):
        if run.frames == 288:  # The next turn reports.
            monkeypatch.setattr(sys.stderr, "write", broken)
            signal.raise_signal(signal.SIGINT)

    with after_each_turn(press), pytest.raises(Interrupted):
        run(tmp_path)
    monkeypatch.undo()
    assert saved_frames(tmp_path) == [304, 208]


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint(tmp_path, reference):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(run):
        if run.frames == 256:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    message = r"checkpoints could not be written: File too large\. The checkpoint of frame 208"
    try:
        with after_each_turn(fill_disk), pytest.raises(RunError, match=message):
            run(tmp_path, "checkpoint_every=100", "checkpoint_keep=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint-000000000208"]
    resume(tmp_path)
    assert same_weights(tmp_path, reference)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[data.index(b"/data/0") + 400] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("components/*collector/state.pt", lambda file: file.write_bytes(file.read_bytes()[:-99])),
        ("components/*networks/state.pt", flip_a_bit),
        ("components/*replay/state.pt", os.remove),
        ("manifest.json", lambda file: file.write_text("{")),
    ],
)
def test_a_damaged_newest_checkpoint_gives_way(finished, reference, pattern, damage, capsys):
    damage(*finished.glob(f"checkpoints/*400/{pattern}"))
    resume(finished)
    said = capsys.readouterr().err
    assert "Skipping the damaged checkpoint-000000000400" in said and "after 208 frames" in said
    assert same_weights(finished, reference) and rows(finished) == rows(reference)
    assert saved_frames(finished) == [400, 208]


def test_when_all_are_damaged_nothing_is_touched(finished):
    for file in finished.glob("checkpoints/*/manifest.json"):
        file.write_text("")
    before = contents(finished)
    with pytest.raises(RunError, match=r"Every checkpoint in .* is damaged"):
        resume(finished, "total_frames=800")
    assert contents(finished) == before


def test_half_a_row_of_metrics_is_mended(tmp_path, reference):
    with killed_at(320):
        run(tmp_path)
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("40")
    resume(tmp_path)
    assert rows(tmp_path) == rows(reference)


@pytest.mark.parametrize(
    ("overrides", "loss"),
    [
        ("learner.lr=1e30 replay.alpha=0", "loss_q"),
        ("learner.lr=1e30", "loss_q"),
        ("bonus.lr=1e30", "loss_world_model"),
    ],
)
def test_a_run_that_diverges_names_the_loss_and_keeps_a_good_checkpoint(tmp_path, overrides, loss):
    with pytest.raises(RunError, match=rf"{loss} became (nan|inf).* frame 112 is kept"):
        run(tmp_path, *overrides.split(), "learner.frames_per_update=4", "checkpoint_every=100")
    assert not (tmp_path / "weights.pt").exists()
    saved = Checkpoints(tmp_path).newest_intact().states["networks"]
    assert all(value.isfinite().all() for value in saved.values())


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    def spoil(run):
        if run.frames == 96:
            run.networks["q_network"].gru.weight_hh.data[0, 0] = float("nan")

    with after_each_turn(spoil), pytest.raises(RunError, match=r"weight_hh stopped being finite"):
        run(tmp_path, "checkpoint_every=16")
    assert saved_frames(tmp_path) == [96, 80]


def test_another_runs_folder_is_never_overwritten(tmp_path):
    (tmp_path / "weights.pt").write_text("precious")
    with pytest.raises(RunError, match="already holds files"):
        run(tmp_path)
    assert os.listdir(tmp_path) == ["weights.pt"]
