"""How a model is saved and opened."""

import json
import warnings
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from cvae_fast.causal import graph as graphs
from cvae_fast.causal import variables
from cvae_fast.data.preparation import Preparation
from cvae_fast.errors import InputError
from cvae_fast.files import CONFIG, LOSSES, METRICS, WEIGHTS, save_tensors, write_json
from cvae_fast.models import methods
from cvae_fast.models.interface import ConceptModel, Subject
from cvae_fast.runs import format1
from cvae_fast.runs.workspace import building, workspace_of

FORMAT = 2
_HISTORY, _SEEN = "graph.history", "pictures.seen"


def stamp() -> dict[str, str]:
    """When something is made, and by which version."""
    try:
        version = metadata.version("cvae-fast")
    except metadata.PackageNotFoundError:  # a checkout that is run without being installed
        version = "unknown"
    return {"date": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"), "version": version}


def save(model: ConceptModel, folder: Path) -> None:
    arrays = {_HISTORY: model.graph.graph.get("history"), _SEEN: model.seen}
    records = {name: torch.from_numpy(x) for name, x in arrays.items() if x is not None}
    config = {"format": FORMAT, "concepts": model.concepts, "edges": graphs.edge_records(model.graph)}
    if model.origin.get("format") == 1:  # its origin holds the rest
        save_tensors(format1.tensors_of(model) | records, folder / WEIGHTS)
    else:
        save_tensors(model.state_dict() | records, folder / WEIGHTS)
        config["variables"] = [variable.record() for variable in model.variables]
        config |= {"preparation": asdict(model.preparation), "model": asdict(model.config)}
    write_json(config | model.origin, folder / CONFIG)


def save_as_run(model: ConceptModel, run: Path, overwrite: bool) -> None:
    with building(run, overwrite, resume=False) as workspace:
        save(model, workspace)
        (workspace / LOSSES).unlink()


def read_config(run: str | Path) -> dict[str, Any]:
    path = Path(run) / CONFIG
    if not path.is_file():
        reason = f"it has no {CONFIG}" if Path(run).exists() else "it does not exist"
        unfinished = "; training was stopped, and can be resumed" if workspace_of(Path(run)).exists() else ""
        raise InputError(f"{run} is not a run folder: {reason}{unfinished}")
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
        newer = config["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None
    if newer:
        raise InputError(f"{run} has the newer format {config['format']}; upgrade cvae-fast to open it")
    return config


def read_scores(run: Path) -> dict[str, Any]:
    try:
        return json.loads((run / METRICS).read_text(encoding="utf-8"))
    except ValueError as error:
        raise InputError(f"{run / METRICS} is damaged: {error}") from None


def load(
    run: str | Path,
    device: str | torch.device = "cpu",
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
) -> ConceptModel:
    """Opens a run folder. One trained with your own `encoder` or `decoder` needs such a module again."""
    config = read_config(run)
    for name, module in (("encoder", encoder), ("decoder", decoder)):
        if module is not None and name not in config.get("own_modules", ()):
            raise InputError(f"{run} was trained with the standard {name}, so it would ignore yours")
        if module is None and name in config.get("own_modules", ()):
            raise InputError(f"{run} was trained with its own {name}: open it with cf.load(run, {name}=...)")
    if not config.get("finished", True):
        warnings.warn(f"{run} is trained, but the fits that follow training failed", stacklevel=2)
    try:
        tensors = safetensors.torch.load_file(Path(run) / WEIGHTS)
        graph = graphs.from_records(config["concepts"], config["edges"])
        if _HISTORY in tensors:
            graph.graph["history"] = tensors.pop(_HISTORY).clone().numpy()
        seen = tensors.pop(_SEEN).clone().numpy() if _SEEN in tensors else None
        with torch.random.fork_rng(devices=[]):
            if config["format"] == 1:
                model, tensors = format1.open_model(config, graph, tensors, encoder, decoder)
            else:
                preparation = Preparation.from_record(config.pop("preparation"))
                subject = Subject([*map(variables.from_record, config.pop("variables"))], graph, preparation)
                model = methods.named(config["method"]).from_config(subject, config.pop("model"), encoder, decoder)
        model.seen, model.origin = seen, {key: x for key, x in config.items() if key not in ("concepts", "edges")}
        model.load_state_dict(tensors)
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"{run} is damaged, or its modules differ: {' '.join(str(error).split())[:300]}") from None
    return model.to(device).eval()
