"""`fit`: from labelled pictures to a trained model and its run folder."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import torch
from torch import nn

from cvae_fast.causal.discovery import discover
from cvae_fast.causal.discovery.regression import Mechanism
from cvae_fast.causal.graph import Edges, Graph
from cvae_fast.data.dataset import Data
from cvae_fast.errors import InputError, TrainingError, check_choice
from cvae_fast.files import METRICS, write_json
from cvae_fast.models import methods
from cvae_fast.models.interface import ConceptModel, Options
from cvae_fast.nets.choice import Networks
from cvae_fast.report.page import write_report
from cvae_fast.runs import folder
from cvae_fast.runs.workspace import building
from cvae_fast.scoring.evaluate import evaluate
from cvae_fast.train.devices import choose_device, from_first_process, process_group
from cvae_fast.train.loop import Callback, Progress, Schedule, train

__all__ = ["Progress", "fit"]


def fit(
    data: Data,
    seed: int = 0,
    out: str | Path | None = None,
    *,
    require: Edges = (),
    forbid: Edges = (),
    tiers: Iterable[Iterable[str]] = (),
    graph: Edges | Graph | None = None,
    mechanism: Mechanism = "nonlinear",
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    method: str = methods.DEFAULT,
    networks: Networks = "auto",
    d: int | None = None,
    extra: int | None = None,
    steps: int | None = None,
    batch_size: int = 64,
    device: str | torch.device = "auto",
    resume: bool = False,
    overwrite: bool = False,
    callback: Callback | None = None,
) -> ConceptModel:
    """Learns the graph from the training labels, then the model from the pictures. With `out`, also scores
    it and writes a run folder. docs/training.md describes each option."""
    if not isinstance(data, Data):
        raise TypeError(f"data must come from load_data, got {type(data).__name__}")
    kind = methods.named(method)
    check_choice("networks", networks, Networks)
    check_choice("mechanism", mechanism, Mechanism)
    for name, value, least in (
        ("steps", steps, 1),
        ("batch_size", batch_size, 1),
        ("d", d, 1),
        ("extra", extra, 0),
        ("seed", seed, 0),
    ):
        if value is not None and value < least:
            raise InputError(f"{name} must be at least {least}, got {value}")
    if not kind.takes_prior_knowledge and (require or forbid or tiers or graph is not None):
        raise InputError(f"the method {method} takes no prior knowledge of the graph")
    if resume and out is None:
        raise InputError("to resume, name the run folder with out=")
    started, target = time.monotonic(), choose_device(device)
    schedule = Schedule(seed, steps, batch_size)
    table = pd.DataFrame(data.train.labels.double().numpy(), columns=data.concepts)

    def learn_graph(mechanism: Mechanism) -> Graph:
        found = discover(table, seed, require=require, forbid=forbid, tiers=tiers, graph=graph, mechanism=mechanism)
        return from_first_process(found)  # unlike machines round differently, and might disagree on an edge

    with (
        process_group(target) as is_first,
        building(Path(out), overwrite, resume) if out is not None and is_first else nullcontext() as workspace,
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
    ):
        torch.default_generator.manual_seed(seed)
        model = kind.for_data(data, learn_graph, Options(d, extra, encoder, decoder, networks, mechanism))
        digest = data.digest
        settings = digest, method, schedule, sorted(model.graph.edges), model.architecture
        fingerprint = hashlib.sha256(repr(settings).encode()).hexdigest()
        started -= train(model.to(target), data.train, schedule, workspace, fingerprint, callback if is_first else None)
        own = [name for name, module in (("encoder", encoder), ("decoder", decoder)) if module is not None]
        details = {"own_modules": own, "training": asdict(schedule), "data": data.origin, "digest": digest}
        try:
            with _keeping(model, "finishing it", out):
                model.finish(data.train)
        except TrainingError:
            if workspace:
                folder.save(model, workspace, method, details | {"finished": False})
            raise
        if workspace:
            folder.save(model, workspace, method, details)
            with _keeping(model, "scoring it", out):
                scores = evaluate(model, data) | {"seconds": round(time.monotonic() - started, 1)}
                write_json(scores, workspace / METRICS)
            with _keeping(model, "its report", out):
                write_report(model, data, scores, workspace, Path(out or "").resolve().name)
    return model


@contextmanager
def _keeping(model: ConceptModel, stage: str, out: str | Path | None) -> Iterator[None]:
    """A failure after training says where the model is."""
    try:
        yield
    except Exception as error:
        place = "this error's .model" if out is None else out
        raise TrainingError(f"the model is trained, and kept in {place}, but {stage} failed: {error}", model) from error
