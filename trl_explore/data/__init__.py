"""Replay, and stored episodes."""

from trl_explore.data.sequence_buffer import SequenceReplayBuffer
from trl_explore.data.trajectories import Trajectories

__all__ = ["SequenceReplayBuffer", "Trajectories"]
