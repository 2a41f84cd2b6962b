"""The frames behind the page's sliders."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from cvae_fast.causal.variables import Numbers
from cvae_fast.data.pixels import to_pil
from cvae_fast.models.interface import ConceptModel
from cvae_fast.report.grids import sweep_of
from cvae_fast.report.plots import MOST_CONCEPTS

_FRAMES, _STRIP, _MOST_LEVELS, _PICTURES = 13, 5, 40, (2, 4)
_NUMBERS = 5_000_000  # in all the frames, unless the fewest pictures need more


def data_uri(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def png_of(image: Tensor) -> str:
    to_pil(image).save(buffer := io.BytesIO(), "PNG", compress_level=4)
    return data_uri(buffer.getvalue(), "image/png")


def examples(model: ConceptModel, images: Tensor) -> list[dict[str, Any]]:
    """For the first few of the `images`: the picture, and a slider for each concept."""
    variables = model.variables[:MOST_CONCEPTS]
    sweeps = [sweep_of(model, i, _MOST_LEVELS if x.levels else _FRAMES).numpy() for i, x in enumerate(variables)]
    images = images[: np.clip(_NUMBERS // (sum(map(len, sweeps)) * images[0].numel()), *_PICTURES)]
    readings = model.encode(images).double().numpy().T
    sliders = [_sliders(model, images, i, sweep, variables[i].nearest(readings[i])) for i, sweep in enumerate(sweeps)]
    return [{"given": png_of(image), "sliders": own} for image, *own in zip(images, *sliders, strict=True)]


def _sliders(
    model: ConceptModel, images: Tensor, concept: int, sweep: Numbers, own: Numbers
) -> Iterator[dict[str, Any]]:
    """One for each picture. It starts at the picture's `own` value, which is one of its frames."""
    name, stops = model.concepts[concept], [np.unique([*sweep, value]) for value in own]
    counts = [*map(len, stops)]
    result = model.counterfactual(images.repeat_interleave(torch.tensor(counts), 0), {name: np.concatenate(stops)})
    descendants = nx.descendants(model.graph, name)
    shown = [concept, *(i for i, other in enumerate(model.concepts) if other in descendants)]
    strip = np.unique(np.quantile(sweep, np.linspace(0, 1, _STRIP), method="nearest"))
    for start, stop, frames, values in zip(own, stops, *(x.split(counts) for x in result), strict=True):
        yield {
            "names": [model.concepts[i] for i in shown],
            "start": int(stop.searchsorted(start)),
            "strip": stop.searchsorted(strip).tolist(),
            "frames": [*map(png_of, frames)],
            "values": [[model.variables[i].text_of(row[i]) for i in shown] for row in values.tolist()],
        }
