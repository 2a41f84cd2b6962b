"""A tiny scene, and the command line as users call it."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from cvae_fast import cli


def bar_values(count=600, seed=0):
    """`cause` sets `effect` exactly, and `other` is independent."""
    cause, other = np.random.default_rng(seed).uniform(2, 14, (2, count))
    return pd.DataFrame({"cause": cause, "effect": 2 + (cause - 8) ** 2 / 3, "other": other})


def draw_bars(values):
    """Grey 24 × 16 pictures with a bar as long as each value."""
    lengths = torch.tensor(np.asarray(values).copy(), dtype=torch.float32)
    images = torch.zeros(len(lengths), 1, 3, 8, 16)
    images[:, 0, :, 2:6] = (lengths[..., None, None] - torch.arange(16)).clamp(0, 1)
    return (images.view(-1, 1, 24, 16) * 255).round().byte()


def write_pictures(folder, values, name="{:04}.png".format):
    """Returns their sheet."""
    files = [*map(name, range(len(values)))]
    for file, image in zip(files, draw_bars(values), strict=True):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(folder / file)
    return values.assign(file=files)[["file", *values]].reset_index(drop=True)


def write_bars(folder, count=600):
    write_pictures(folder, bar_values(count)).to_csv(folder / "labels.csv", index=False)
    return folder


def everything(data):
    return torch.cat([split.images for split in data.splits]), torch.cat([split.labels for split in data.splits])


def pictures_in(split):
    return [x.numpy().tobytes() for x in split.images]


def assert_labels_match_pictures(data):
    images, labels = everything(data)
    known = ~labels.isnan().any(1)
    assert known.any()
    assert (images[known].int() - draw_bars(labels[known, :3]).int()).abs().max() <= 1


def command(*arguments):
    """Runs cvae-fast in this process, and returns None or its error."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["cvae-fast", *map(str, arguments)])
        cli.main()
    assert "\n" not in str(stop.value.code)
    return stop.value.code or None
