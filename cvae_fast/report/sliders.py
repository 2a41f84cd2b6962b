"""The frames behind the page's sliders."""

import base64
import io
import math
from typing import Any

import networkx as nx
import numpy as np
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
    return [
        {"given": png_of(image), "sliders": [_slider(model, image, i, sweep, own[i]) for i, sweep in enumerate(sweeps)]}
        for image, own in zip(images, model.encode(images).double().numpy(), strict=True)
    ]


def _slider(model: ConceptModel, image: Tensor, concept: int, sweep: Numbers, own: float) -> dict[str, Any]:
    """It starts at the picture's `own` value, which is one of its frames."""
    name, own = model.concepts[concept], model.variables[concept].nearest(np.array([own]))[0]
    values = np.unique([*sweep, own])
    result = model.counterfactual(image.expand(len(values), *image.shape), {name: values})
    descendants = nx.descendants(model.graph, name)
    shown = [concept, *(i for i, other in enumerate(model.concepts) if other in descendants)]
    return {
        "names": [model.concepts[i] for i in shown],
        "start": int(values.searchsorted(own)),
        "strip": values.searchsorted(sweep[:: math.ceil((len(sweep) - 1) / (_STRIP - 1)) or 1]).tolist(),
        "frames": [*map(png_of, result.images)],
        "values": [[model.variables[i].text_of(row[i]) for i in shown] for row in result.values.tolist()],
    }
