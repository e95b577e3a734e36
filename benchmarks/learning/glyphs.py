"""A small convolutional net with BatchNorm, which tells apart generated glyphs under distortion and noise."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.learning.tasks import Task

_CLASSES, _STROKES, _SIDE = 40, 3, 16
_TRAIN_ROWS, _HELD_OUT_ROWS = 24_000, 2_000


def task() -> Task:
    rows = _rows(_TRAIN_ROWS + _HELD_OUT_ROWS)
    return Task(rows[:_TRAIN_ROWS], rows[_TRAIN_ROWS:], _net, _losses)


def _rows(count: int) -> Tensor:
    """Each is a class, and then the pixels of that class's strokes with their ends moved at random."""
    random = torch.Generator().manual_seed(0)
    glyphs = (0.15 + 0.7 * torch.rand(_CLASSES, _STROKES, 2, 2, generator=random)) * _SIDE
    labels = torch.randint(_CLASSES, (count,), generator=random)
    ends = glyphs[labels] + 0.8 * torch.randn(count, _STROKES, 2, 2, generator=random)
    ends += torch.randn(count, 1, 1, 2, generator=random)
    pixels = torch.cat([_drawn(part) for part in torch.split(ends, 500)])
    pixels += 0.3 * torch.randn(pixels.shape, generator=random)
    return torch.cat([labels[:, None], pixels], 1)


def _drawn(ends: Tensor) -> Tensor:
    """A pixel is as bright as it is near to a stroke. `ends` is `[image, stroke, end, axis]`."""
    centres = torch.cartesian_prod(torch.arange(_SIDE), torch.arange(_SIDE)) + 0.5
    offsets, strokes = centres - ends[:, :, :1], ends[:, :, 1:] - ends[:, :, :1]
    along = (offsets @ strokes.mT / (strokes @ strokes.mT)).clamp(0, 1)
    return (-(offsets - along * strokes).square().sum(-1).amin(1)).exp()


def _net(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    net = nn.Sequential()
    for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 48, 2)):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        net += nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())
    return net + nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(4 * 48, _CLASSES))


def _losses(models: Sequence[nn.Module], rows: Tensor) -> Tensor:
    images, labels = rows[..., 1:].unflatten(-1, (1, _SIDE, _SIDE)), rows[..., 0].long()
    return torch.stack([functional.cross_entropy(net(images[n]), labels[n]) for n, net in enumerate(models)])
