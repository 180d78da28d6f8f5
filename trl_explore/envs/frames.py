"""Smaller images, and stacks of the last observations, for any of our batched envs.

Neither transform keeps a state of its own, so both run in a graph, resume, and export.
"""

import functools
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec
from torchrl.envs import Transform

from trl_explore.functional.images import channels_first
from trl_explore.modules.specs import (
    ImageSpec,
    Path,
    entries_of,
    is_image_spec,
    rearranged,
    stacked_dim,
)

_LUMINANCE = (0.299, 0.587, 0.114)


class _OnEntries(Transform):
    """Changes each entry of ``"observation"``, whose spec for one env it is given."""

    def __init__(self, spec: TensorSpec) -> None:
        super().__init__(in_keys=[], out_keys=[])
        self._specs = entries_of(spec)

    def _new_specs(self) -> dict[Path, TensorSpec]:
        raise NotImplementedError

    def transform_observation_spec(self, spec: Composite) -> Composite:
        for path, own in self._new_specs().items():
            spec["observation", *path] = own.expand(*spec.shape, *own.shape).to(spec.device)
        return spec


class Resize(_OnEntries):
    """Resize each image of ``"observation"``, make it grey, or both. It becomes ``[C, H, W]``.

    Args:
        spec: the observation spec of one env.
        size: the new height and width, or None to keep them.
        grey: whether each three channels of red, green and blue become one.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth(pixels=True)
        >>> resize = Resize(env.observation_spec_unbatched["observation"], (12, 16), grey=True)
        >>> env.append_transform(resize).reset()["observation"].shape
        torch.Size([1, 1, 12, 16])
    """

    def __init__(
        self, spec: TensorSpec, size: tuple[int, int] | None = None, *, grey: bool = False
    ) -> None:
        super().__init__(spec)
        self.size, self.grey = size, grey
        self._specs = {path: own for path, own in self._specs.items() if is_image_spec(own)}
        if not self._specs:
            raise ValueError("The observation has no image.")
        self._new_specs()

    def _new_specs(self) -> dict[Path, TensorSpec]:
        specs = {}
        for path, own in self._specs.items():
            low, high = (own.space.low.min(), own.space.high.max()) if own.space else (0, 255)
            shape = self._changed(own, own.zero((1,))).shape[1:]
            specs[path] = ImageSpec(float(low), float(high), shape, own.device, own.dtype)
        return specs

    def _changed(self, spec: TensorSpec, images: Tensor) -> Tensor:
        planes = (images if isinstance(spec, ImageSpec) else channels_first(images)).float()
        if self.grey and planes.shape[1] > 1:
            if planes.shape[1] % 3:
                raise ValueError(f"An image has {planes.shape[1]} channels, which are no colours.")
            colours = planes.unflatten(1, (-1, 3)).unbind(2)
            planes = sum(share * x for share, x in zip(_LUMINANCE, colours, strict=True))  # type: ignore[assignment]
        if self.size is not None:
            planes = nn.functional.interpolate(planes, self.size, mode="bilinear", antialias=True)
        return (
            (planes if images.is_floating_point() else planes.round()).to(images.dtype).contiguous()
        )

    def _call(self, step: TensorDictBase) -> TensorDictBase:
        step = step.copy()
        for path, spec in self._specs.items():
            step.set(("observation", *path), self._changed(spec, step.get(("observation", *path))))
        return step

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        return self._call(reset)


class FrameStack(_OnEntries):
    """Join the last ``frames`` of each entry of ``"observation"``, with the newest last.

    Images are joined along their channels, and all else along its last dimension. An episode
    begins with copies of its first observation.

    Args:
        spec: the observation spec of one env.
        frames: how many.

    Example:
        >>> from trl_explore.envs import Labyrinth
        >>> env = Labyrinth()
        >>> stack = FrameStack(env.observation_spec_unbatched["observation"], 3)
        >>> env.append_transform(stack).rollout(2)["observation"].shape
        torch.Size([1, 2, 12])
    """

    def __init__(self, spec: TensorSpec, frames: int) -> None:
        super().__init__(spec)
        self.frames = frames

    @property
    def is_along_the_first_dimension(self) -> bool:
        """Whether the observation is one tensor that is stacked so, as a replay buffer can use."""
        return list(self._specs) == [()] and stacked_dim(self._specs[()]) == -3

    def _repeated(self, spec: TensorSpec, values: Tensor) -> Tensor:
        return torch.cat([_as_frame(spec, values)] * self.frames, stacked_dim(spec))

    def _new_specs(self) -> dict[Path, TensorSpec]:
        specs = {}
        for path, own in self._specs.items():
            specs[path] = rearranged(own, functools.partial(self._repeated, own))
            if is_image_spec(own):  # Its shape may no longer tell which end has the channels.
                specs[path].__class__ = ImageSpec
        return specs

    def _set_each(self, step: TensorDictBase, stack: Callable[..., Tensor]) -> TensorDictBase:
        step = step.copy()
        for path, spec in self._specs.items():
            step.set(key := ("observation", *path), stack(key, spec, step.get(key)))
        return step

    def _reset(self, tensordict: TensorDictBase, reset: TensorDictBase) -> TensorDictBase:
        return self._set_each(reset, lambda _, spec, first: self._repeated(spec, first))

    def _step(self, before: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        def stack(key: Path, spec: TensorSpec, newest: Tensor) -> Tensor:
            newest, dim = _as_frame(spec, newest), stacked_dim(spec)
            size = newest.shape[dim]
            return torch.cat(
                [before.get(key).narrow(dim, size, (self.frames - 1) * size), newest], dim
            )

        return self._set_each(after, stack)


def _as_frame(spec: TensorSpec, values: Tensor) -> Tensor:
    """Take one value, or one for each env. A scalar gets a dimension, and an image is planar."""
    if is_image_spec(spec) and not isinstance(spec, ImageSpec):
        planes = channels_first(values.reshape(-1, *spec.shape))
        return planes.view(*values.shape[: -len(spec.shape)], *planes.shape[1:])
    return values if spec.shape else values.unsqueeze(-1)
