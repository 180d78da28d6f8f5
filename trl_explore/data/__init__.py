"""Replay, and stored episodes."""

from trl_explore.data.curious_sampler import Curiosity, CuriousSampler
from trl_explore.data.sequence_buffer import SequenceReplayBuffer
from trl_explore.data.trajectories import Trajectories

__all__ = ["Curiosity", "CuriousSampler", "SequenceReplayBuffer", "Trajectories"]
