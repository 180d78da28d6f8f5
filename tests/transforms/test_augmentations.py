import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from trl_explore.envs import Atari
from trl_explore.transforms import RandomCrop, RandomIntensity, RandomOverlay, RandomShift

KINDS = {"shift": (RandomShift, 2), "crop": (RandomCrop, 8), "intensity": (RandomIntensity, 0.2)}
KINDS |= {"overlay": (RandomOverlay, 0.5)}
every_kind = pytest.mark.parametrize(("kind", "size"), KINDS.values(), ids=KINDS)


def copies(shape, *batch_size):
    """One picture in every sample, step, channel and key."""
    picture = torch.randint(200, (12, 12), dtype=torch.uint8)
    images = (picture[..., None] if shape[-1] == 3 else picture).expand(*batch_size, *shape)
    return TensorDict(observation=images, next={"observation": images}, batch_size=batch_size)


@every_kind
@pytest.mark.parametrize("shape", [(4, 12, 12), (12, 12, 3), (12, 12)])
def test_each_sample_gets_its_own_draw_and_all_its_frames_share_it(kind, size, shape):
    batch = kind(size)(copies(shape, 32, 5))
    images = batch["observation"]
    assert images.equal(batch["next", "observation"]) and images.dtype == torch.uint8
    planes = images.movedim(-1, 2) if shape[-1] == 3 else images
    planes = planes.flatten(1, -3)
    assert planes.shape[-2:] == ((8, 8) if kind is RandomCrop else (12, 12))
    assert planes.eq(planes[:, :1]).all() and len(planes.unique(dim=0)) > 10


@every_kind
def test_on_a_buffer_it_leaves_the_stored_frames_alone_and_keys_can_differ(kind, size):
    stored = copies((1, 12, 12), 32)
    transform = kind(size, share_across_keys=False)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(32), batch_size=16)
    buffer.append_transform(transform).extend(stored.clone())
    sample = buffer.sample()
    assert not sample["observation"].equal(sample["next", "observation"])
    assert buffer.storage[:]["observation"].equal(stored["observation"])


@every_kind
def test_it_compiles_whole_and_draws_fresh_noise(kind, size):
    compiled = torch.compile(kind(size), fullgraph=True, backend="aot_eager")
    batch = copies((2, 12, 12), 16).clone()
    assert not compiled(batch.copy())["observation"].equal(compiled(batch.copy())["observation"])


def test_vectors_and_envs_are_refused():
    with pytest.raises(ValueError, match="needs a batch of images"):
        RandomShift(in_keys="observation")(TensorDict(observation=torch.ones(4, 3), batch_size=[4]))
    with pytest.raises(RuntimeError, match="not to an env"):
        Atari("Pong").append_transform(RandomShift()).reset()
