"""Opens runs of format 1, with the networks that they were trained with. Nothing here can be trained."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cvae_fast.causal.graph import Graph
from cvae_fast.causal.variables import Binary, Continuous, Variable
from cvae_fast.data.dataset import Data
from cvae_fast.data.preparation import Preparation
from cvae_fast.data.splits import Keys
from cvae_fast.models import methods
from cvae_fast.models.backbone import BackboneModel
from cvae_fast.models.interface import ConceptModel, Subject
from cvae_fast.nets.decoder import ModuleDecoder
from cvae_fast.nets.parts import OwnModule
from cvae_fast.runs.format1 import natural, scenes
from cvae_fast.runs.format1.model import CausalVAE1

_OWN = {"encoder": "encoder.module.module.", "decoder": "decoder.own.module."}  # where a user's modules are now


@dataclass(frozen=True)
class Architecture:
    networks: str
    patches: list[int]
    d: int
    extra: int
    mechanism: str


def open_model(
    config: dict[str, Any],
    graph: Graph,
    tensors: dict[str, Tensor],
    encoder: nn.Module | None,
    decoder: nn.Module | None,
) -> tuple[ConceptModel, dict[str, Tensor]]:
    """The model, and its weights under today's names."""
    architecture = dict(config["architecture"])
    kind: Any = methods.named(config["method"])
    channels, height, width = architecture.pop("image_shape")
    units = {name.rpartition(".")[2]: x.tolist() for name, x in tensors.items() if "units." in name}
    variables: list[Variable] = [
        Binary(name, tuple(int(x) if x % 1 == 0 else x for x in (low, high))) if binary else Continuous(name)
        for name, low, high, binary in zip(graph, units["low"], units["high"], units["binary"], strict=True)
    ]
    # Format 1 took 16 bits for the range of every deep picture, and any picture of CelebA's size for a face.
    subject = Subject(variables, graph, Preparation((channels, height, width), (0, 65535), faces=height == width))
    for name in config.get("own_modules", ()):
        tensors = {key.replace(f"{name}.module.", _OWN[name], 1): x for key, x in tensors.items()}
    tensors = {name: x for name, x in tensors.items() if not name.endswith("units.binary")}
    if not issubclass(kind, BackboneModel):
        return kind.from_config(subject, architecture, encoder, decoder), tensors
    parent = CausalVAE1 if kind.takes_prior_knowledge else kind
    with_old_networks = type(kind.__name__, (parent,), {"networks": _networks, "guards_effects": kind.guards_effects})
    return with_old_networks(subject, Architecture(**architecture), encoder, decoder), tensors


def tensors_of(model: ConceptModel) -> dict[str, Tensor]:
    """The weights of a model that `open_model` gave, under their old names."""
    tensors = model.state_dict()
    for name in model.origin.get("own_modules", ()):
        tensors = {key.replace(_OWN[name], f"{name}.module.", 1): x for key, x in tensors.items()}
    prefix = next(name for name in tensors if name.endswith("units.low")).removesuffix("low")
    return tensors | {f"{prefix}binary": torch.tensor([bool(x.levels) for x in model.variables])}


def _networks(model: Any, encoder: nn.Module | None, decoder: nn.Module | None) -> tuple[nn.Module, nn.Module]:
    shape, size, extra, patches = model.image_shape, model.concept_latents, model.config.extra, model.config.patches
    is_natural = model.config.networks == "natural"
    features = scenes.SceneFeatures(shape) if encoder is None else OwnModule(encoder, torch.zeros(2, *shape))
    reads_naturally = is_natural and encoder is None
    first = (
        natural.NaturalEncoder(shape, size, extra)
        if reads_naturally
        else scenes.ModuleEncoder(features, shape, size, extra)
    )
    if decoder is not None:
        return first, ModuleDecoder(decoder, shape, size + extra, 0)
    if is_natural:
        return first, natural.NaturalDecoder(shape, size, extra)
    if model.guards_effects:
        return first, scenes.GatedPatchDecoder(shape, size, extra, patches)
    return first, scenes.PatchDecoder(shape, size + extra, patches)


def pictures_seen(data: Data, digest: str) -> Keys | None:
    """Format 1 kept only a digest of its training part. If `data` is that set, one of its two rules for the split
    gives that digest again: all but the test part trained, or all but a seeded fifth."""
    if len(known := [split.sources for split in data.splits if split.sources is not None]) < len(data.splits):
        return None
    sources = np.concatenate(known)
    order, labels = np.argsort(sources[:, 1]), torch.cat([split.labels for split in data.splits]).float()
    shuffled = order[np.random.default_rng(0).permutation(len(order))]
    fifth = shuffled[np.argsort(labels[shuffled].isnan().all(1).numpy(), kind="stable")][::5]
    starts = np.cumsum([0, *map(len, data.splits)])
    for rows in (order[order < starts[-2]], order[~np.isin(order, fifth)]):
        found = hashlib.sha256(repr(data.concepts).encode())
        found.update(labels[rows].numpy().data)
        for row in rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:256].sort().values]:
            part = int(np.searchsorted(starts, row, "right")) - 1
            found.update(data.splits[part].images[row - starts[part]].numpy().data)
        if found.hexdigest() == digest:
            return sources[rows, 0]
    return None
