"""The run folder: how a model is saved and opened, and how the folder comes into being whole or not at all."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from cvae_fast import graph as graphs
from cvae_fast.concept_model import ConceptModel
from cvae_fast.errors import InputError
from cvae_fast.files import replacing
from cvae_fast.methods import METHODS

FORMAT = 1
CONFIG, WEIGHTS, METRICS, LOSSES = "config.json", "model.safetensors", "metrics.json", "losses.csv"
CHECKPOINT = "checkpoint.safetensors"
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


def write_json(content: Any, path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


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
        unfinished = "; training was stopped, and can be resumed" if _workspace_of(Path(run)).exists() else ""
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


def _workspace_of(out: Path) -> Path:
    return out.resolve().with_name(out.resolve().name + ".partial")


def check_destination(out: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not ((out / CONFIG).is_file() and (out / WEIGHTS).is_file() and (out / LOSSES).is_file()):
        raise InputError(f"{out} exists and is not a run folder; choose another place")
    if not overwrite:
        raise InputError(f"{out} already holds a run; choose another place, or ask to overwrite it (--overwrite)")


@contextmanager
def building(out: Path, overwrite: bool, resume: bool) -> Iterator[Path]:
    """A workspace beside `out`, which becomes `out` if the block succeeds. Otherwise it stays only if it
    holds a checkpoint."""
    check_destination(out, overwrite)
    workspace, out = _workspace_of(out), out.resolve()
    if workspace.exists() and any(workspace.iterdir()) and not (workspace / LOSSES).exists():
        raise InputError(f"{workspace} is in the way, and is not an unfinished run")
    workspace.mkdir(parents=True, exist_ok=True)
    lock = os.open(workspace, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another process is training into {out}") from None
        if (workspace / CHECKPOINT).exists() and not (resume or overwrite):
            raise InputError(
                f"{workspace} holds an unfinished run; go on with --resume, or start again with --overwrite"
            )
        for leftover in workspace.iterdir():
            if leftover.name != LOSSES and not (resume and leftover.name == CHECKPOINT):
                leftover.unlink()
        (workspace / LOSSES).touch()
        try:
            yield workspace
        except BaseException:
            if not (workspace / CHECKPOINT).exists():
                shutil.rmtree(workspace)
            raise
        check_destination(out, overwrite)
        _replace_folder(out, workspace)
        (out / CHECKPOINT).unlink(missing_ok=True)
    finally:
        os.close(lock)


def _replace_folder(out: Path, workspace: Path) -> None:
    earlier = out.with_name(f"{out.name}.replaced-{os.getpid()}")
    if out.exists():
        out.rename(earlier)
    workspace.rename(out)
    shutil.rmtree(earlier, ignore_errors=True)
