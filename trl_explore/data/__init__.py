"""Replay, and stored episodes."""

from trl_explore.data.curious_sampler import MODES, Curiosity, CuriousSampler
from trl_explore.data.sequence_buffer import SequenceReplayBuffer
from trl_explore.data.streams import first_rows
from trl_explore.data.trajectories import Trajectories
from trl_explore.data.window_storage import allocate

__all__ = [
    "MODES",
    "Curiosity",
    "CuriousSampler",
    "SequenceReplayBuffer",
    "Trajectories",
    "allocate",
    "first_rows",
]
