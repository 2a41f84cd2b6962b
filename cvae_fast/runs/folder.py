"""How a model is saved and opened."""

import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from cvae_fast.causal import graph as graphs
from cvae_fast.errors import InputError
from cvae_fast.files import CONFIG, METRICS, WEIGHTS, replacing, write_json
from cvae_fast.models.interface import ConceptModel
from cvae_fast.models.methods import METHODS
from cvae_fast.runs.workspace import workspace_of

FORMAT = 1
_HISTORY = "graph.history"


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    shared = len({x.untyped_storage().data_ptr() for x in tensors.values()}) < len(tensors)
    dense = {name: x.detach().to("cpu", copy=shared).contiguous() for name, x in tensors.items()}
    with replacing(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            safetensors.torch.save_file(dense, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None
        temporary.chmod(mode)  # safetensors makes its files private, whatever the umask


def save(model: ConceptModel, folder: Path, method: str, details: dict[str, Any]) -> None:
    history = {_HISTORY: torch.from_numpy(model.graph.graph["history"])} if "history" in model.graph.graph else {}
    save_tensors(model.state_dict() | history, folder / WEIGHTS)
    config = {
        "format": FORMAT,
        "method": method,
        "concepts": model.concepts,
        "edges": graphs.edge_records(model.graph),
        "architecture": asdict(model.architecture),
    }
    write_json(config | details, folder / CONFIG)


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
        if module is None and name in config.get("own_modules", ()):
            raise InputError(f"{run} was trained with its own {name}: open it with cf.load(run, {name}=...)")
    if not config.get("finished", True):
        warnings.warn(f"{run} is trained, but the fits that follow training failed", stacklevel=2)
    try:
        tensors = safetensors.torch.load_file(Path(run) / WEIGHTS)
        graph = graphs.from_records(config["concepts"], config["edges"])
        if _HISTORY in tensors:
            graph.graph["history"] = tensors.pop(_HISTORY).clone().numpy()
        config["architecture"]["image_shape"] = tuple(config["architecture"]["image_shape"])
        with torch.random.fork_rng(devices=[]):
            model = METHODS[config["method"]].from_config(graph, config["architecture"], encoder, decoder)
        model.load_state_dict(tensors)
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"{run} is damaged, or its modules differ: {' '.join(str(error).split())[:300]}") from None
    return model.to(device).eval()
