"""`fit`: from labelled pictures to a trained model and its run folder."""

import hashlib
import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType
from typing import Any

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
from cvae_fast.models.causal_vae import CausalVAE
from cvae_fast.models.config import Pictured
from cvae_fast.models.interface import ConceptModel, Options
from cvae_fast.report.page import write_report
from cvae_fast.runs import folder
from cvae_fast.runs.workspace import building
from cvae_fast.scoring.evaluate import evaluate
from cvae_fast.train import matrices, unlabelled
from cvae_fast.train.devices import choose_device, from_first_process, process_group
from cvae_fast.train.loop import Callback, Progress, Schedule, Trainer
from cvae_fast.train.stopping import STOPPING
from cvae_fast.train.unlabelled import read_unlabelled, under_prior, with_labels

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
    learning_rate: float | None = None,
    loss_weights: Mapping[str, float] | None = None,
    device: str | torch.device = "auto",
    resume: bool = False,
    overwrite: bool = False,
    callback: Callback | None = None,
    command: str | None = None,
) -> ConceptModel:
    """Learns the graph from the training labels, then the model from the pictures. With `out`, also scores
    it and writes a run folder. docs/training.md describes each option."""
    kind, started, target = methods.named(method), time.monotonic(), choose_device(device)
    if not isinstance(data, Data):
        raise TypeError(f"data must come from load_data, got {type(data).__name__}")
    stated = _as_lists(require, forbid, tiers, graph)
    knowledge = Knowledge.of(data.concepts, **stated)
    options = Options(d, extra, encoder, decoder, networks, mechanism, knowledge)
    schedule = Schedule(
        seed, steps, batch_size, None if learning_rate is None else float(learning_rate), _as_numbers(loss_weights)
    )
    _check(options, schedule)
    if not kind.takes_prior_knowledge and stated:
        raise InputError(f"the method {method} takes no prior knowledge of the graph")
    if resume and out is None:
        raise InputError("to resume, name the run folder with out=")

    with (
        process_group(target) as is_first,
        building(Path(out), overwrite, resume) if out is not None and is_first else nullcontext() as workspace,
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
    ):
        torch.default_generator.manual_seed(seed)
        model, taught = _causal_model(kind, data, options, seed, is_first)
        model.to(target)
        _record_origin(model, data, method, options, schedule)
        known = knowledge.required.tolist(), knowledge.allowed.tolist()  # the same in whatever order it was stated
        settings = [model.origin, known, sorted(model.graph.edges), model.config]
        fingerprint = hashlib.sha256(repr(settings).encode()).hexdigest()
        model.origin |= {"knowledge": stated, "made": folder.stamp() | {"command": command}}

        trainer = Trainer(model, taught, schedule, workspace, fingerprint, callback if is_first else None)
        recipe = model.recipe(len(data.train))
        recipe = replace(recipe, steps=steps or recipe.steps)
        for part in model.rounds(recipe, taught.train, None if steps else trainer.held_back_error):
            trainer.run(part)
        with _keeping(model, "finishing it", out, unfinished=workspace):
            further = model.finish(taught.train, recipe.steps)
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


def _causal_model(
    kind: type[ConceptModel], data: Data, options: Options, seed: int, is_first: bool
) -> tuple[ConceptModel, Data]:
    """The model with its graph and mechanisms, and the data that its networks learn from. Where labels are scarce,
    both include what can be read from the unlabelled pictures."""
    readings = from_first_process(read_unlabelled(data) if issubclass(kind, CausalVAE) and is_first else None)
    read = with_labels(data, readings.accepted(readings.values, readings.trusted)) if readings else data

    def learn_graph(mechanism: Mechanism) -> Graph:
        assert options.knowledge
        labels = Labels(data.variables, read.train.labels.double().numpy())
        # Unlike machines round differently, and might disagree on an edge.
        return from_first_process(discovery.learn(labels, options.knowledge, mechanism, seed))

    model = kind.for_data(read, learn_graph, options)
    if readings and isinstance(model, CausalVAE):
        return model, with_labels(data, under_prior(readings, model.scm))
    return model, data


def _as_lists(
    require: Edges, forbid: Edges, tiers: Iterable[Iterable[str]], graph: Edges | Graph | None
) -> dict[str, Any]:
    """The prior knowledge that was stated, as JSON holds it. What is malformed stays so, to be refused."""
    parts = {"require": require, "forbid": forbid, "tiers": tiers, "graph": getattr(graph, "edges", graph)}
    lists = {
        key: [x if isinstance(x, str) else [*map(str, x)] for x in own] for key, own in parts.items() if own is not None
    }
    return {key: own for key, own in lists.items() if own or key == "graph"}


def _as_numbers(loss_weights: Mapping[str, float] | None) -> dict[str, float] | None:
    return {name: float(loss_weights[name]) for name in sorted(loss_weights)} if loss_weights else None


def _check(options: Options, schedule: Schedule) -> None:
    if torch.get_default_dtype() != torch.float32:
        raise InputError(f"training needs torch's default dtype to be float32, and it is {torch.get_default_dtype()}")
    check_choice("networks", options.networks, Pictured)
    check_choice("mechanism", options.mechanism or "nonlinear", Mechanism)
    check_seed(schedule.seed)
    sizes = {"steps": schedule.steps, "batch_size": schedule.batch_size, "d": options.d, "extra": options.extra}
    for name, value in sizes.items():
        if value is not None and value < (least := int(name != "extra")):
            raise InputError(f"{name} must be at least {least}, got {value}")
    if schedule.learning_rate is not None and not 0 < schedule.learning_rate < math.inf:
        raise InputError(f"learning_rate must be a positive number, got {schedule.learning_rate}")
    for name, weight in (schedule.loss_weights or {}).items():
        if not 0 <= weight < math.inf:
            raise InputError(f"the weight of {name!r} must be a number that is not negative, got {weight}")


def _record_origin(model: ConceptModel, data: Data, method: str, options: Options, schedule: Schedule) -> None:
    used = [split for split in (data.train, data.validation) if split]
    model.seen = np.unique(np.concatenate([keys for split in used for keys in (split.keys, split.pixel_keys())]))
    model.origin = {
        "method": method,
        "own_modules": [name for name in ("encoder", "decoder") if getattr(options, name) is not None],
        "training": asdict(schedule),
        "tuning": {
            "optimisers": _constants_of(matrices),
            "stopping": STOPPING,
            "discovery": _constants_of(discovery),
            "unlabelled": _constants_of(unlabelled),
        },
        "data": data.origin,
        "digest": data.digest,
    }


def _constants_of(package: ModuleType) -> dict[str, Any]:
    modules = (module for name, module in sorted(sys.modules.items()) if name.startswith(package.__name__))
    return {
        f"{module.__name__.rpartition('.')[2]}.{name.strip('_').lower()}": value
        for module in modules
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, (int, float, tuple))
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
