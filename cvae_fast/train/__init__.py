"""`fit`: from labelled pictures to a trained model and its run folder."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from cvae_fast.causal import discovery
from cvae_fast.causal.discovery.regression import Mechanism
from cvae_fast.causal.graph import Edges, Graph, Knowledge
from cvae_fast.causal.kinds import Labels
from cvae_fast.data.dataset import Data
from cvae_fast.errors import InputError, TrainingError, check_choice, check_seed
from cvae_fast.files import METRICS, write_json
from cvae_fast.models import methods
from cvae_fast.models.config import Pictured
from cvae_fast.models.interface import ConceptModel, Options
from cvae_fast.report.page import write_report
from cvae_fast.runs import folder
from cvae_fast.runs.workspace import building
from cvae_fast.scoring.evaluate import evaluate
from cvae_fast.train.devices import choose_device, from_first_process, process_group
from cvae_fast.train.loop import Callback, Progress, Schedule, Trainer
from cvae_fast.train.optimisers import MUON
from cvae_fast.train.stopping import STOPPING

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
    mechanism: Mechanism | None = None,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    method: str = methods.DEFAULT,
    networks: Pictured = "auto",
    d: int | None = None,
    extra: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    resume: bool = False,
    overwrite: bool = False,
    callback: Callback | None = None,
) -> ConceptModel:
    """Learns the graph from the training labels, then the model from the pictures. With `out`, also scores
    it and writes a run folder. docs/training.md describes each option."""
    kind, started, target = methods.named(method), time.monotonic(), choose_device(device)
    options, schedule = Options(d, extra, encoder, decoder, networks, mechanism), Schedule(seed, steps, batch_size)
    _check(data, options, schedule)
    if not kind.takes_prior_knowledge and (require or forbid or tiers or graph is not None):
        raise InputError(f"the method {method} takes no prior knowledge of the graph")
    if resume and out is None:
        raise InputError("to resume, name the run folder with out=")
    knowledge = Knowledge.of(data.concepts, require, forbid, tiers, graph)

    def learn_graph(mechanism: Mechanism) -> Graph:
        found = discovery.learn(Labels(data.variables, data.train.labels.double().numpy()), knowledge, mechanism, seed)
        return from_first_process(found)  # unlike machines round differently, and might disagree on an edge

    with (
        process_group(target) as is_first,
        building(Path(out), overwrite, resume) if out is not None and is_first else nullcontext() as workspace,
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
    ):
        torch.default_generator.manual_seed(seed)
        model = kind.for_data(data, learn_graph, options).to(target)
        _record_origin(model, data, method, options, schedule)
        fingerprint = hashlib.sha256(repr([model.origin, sorted(model.graph.edges), model.config]).encode()).hexdigest()

        trainer = Trainer(model, data, schedule, workspace, fingerprint, callback if is_first else None)
        recipe = model.recipe(len(data.train))
        trainer.run(recipe := replace(recipe, steps=steps or recipe.steps))
        with _keeping(model, "finishing it", out, unfinished=workspace):
            further = model.finish(data.train, recipe.steps)
        if further:
            trainer.run(further)

        if workspace:
            folder.save(model, workspace)
            with _keeping(model, "scoring it", out):
                scores = evaluate(model, data)
                scores["seconds"] = round(trainer.earlier_seconds + time.monotonic() - started, 1)
                write_json(scores, workspace / METRICS)
            with _keeping(model, "its report", out):
                write_report(model, data, scores, workspace, Path(out or "").resolve().name)
    return model


def _check(data: Data, options: Options, schedule: Schedule) -> None:
    if not isinstance(data, Data):
        raise TypeError(f"data must come from load_data, got {type(data).__name__}")
    if torch.get_default_dtype() != torch.float32:
        raise InputError(f"training needs torch's default dtype to be float32, and it is {torch.get_default_dtype()}")
    check_choice("networks", options.networks, Pictured)
    check_choice("mechanism", options.mechanism or "nonlinear", Mechanism)
    check_seed(schedule.seed)
    sizes = {"steps": schedule.steps, "batch_size": schedule.batch_size, "d": options.d, "extra": options.extra}
    for name, value in sizes.items():
        if value is not None and value < (least := int(name != "extra")):
            raise InputError(f"{name} must be at least {least}, got {value}")


def _record_origin(model: ConceptModel, data: Data, method: str, options: Options, schedule: Schedule) -> None:
    used = [split for split in (data.train, data.validation) if split]
    model.seen = np.unique(np.concatenate([keys for split in used for keys in (split.keys, split.pixel_keys())]))
    model.origin = {
        "method": method,
        "own_modules": [name for name in ("encoder", "decoder") if getattr(options, name) is not None],
        "training": asdict(schedule),
        "tuning": {"muon": MUON, "stopping": STOPPING, "discovery": discovery.tuned_numbers()},
        "data": data.origin,
        "digest": data.digest,
    }


@contextmanager
def _keeping(model: ConceptModel, stage: str, out: str | Path | None, unfinished: Path | None = None) -> Iterator[None]:
    """A failure after training says where the model is. One that is not saved yet goes into `unfinished`."""
    try:
        yield
    except Exception as error:
        if unfinished:
            model.origin["finished"] = False
            folder.save(model, unfinished)
        place = "this error's .model" if out is None else out
        raise TrainingError(f"the model is trained, and kept in {place}, but {stage} failed: {error}", model) from error
