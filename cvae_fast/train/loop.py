"""The training loop that every model shares: logging, checkpoints and resuming."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
import torch.distributed as dist
from torch import Tensor

from cvae_fast.data.dataset import Split
from cvae_fast.errors import InputError, TrainingError
from cvae_fast.files import CHECKPOINT, LOSSES
from cvae_fast.models.interface import ConceptModel
from cvae_fast.profiling import span
from cvae_fast.runs.folder import save_tensors
from cvae_fast.train.batches import Batches
from cvae_fast.train.devices import from_first_process
from cvae_fast.train.step import Step, keep_freed_memory, prepare_step

LOG_STEPS = 50
CHECKPOINT_SECONDS = 10.0


class Progress(NamedTuple):
    step: int  # how many are done
    steps: int
    losses: dict[str, float]  # means since the last call


Callback = Callable[[Progress], None]


@dataclass(frozen=True)
class Schedule:
    seed: int
    steps: int | None
    batch_size: int


def train(
    model: ConceptModel,
    split: Split,
    schedule: Schedule,
    workspace: Path | None = None,
    fingerprint: str = "",
    callback: Callback | None = None,
) -> float:
    """Trains in place. If `workspace` has a checkpoint, made with the same `fingerprint`, it goes on from there,
    and returns the seconds that training had taken before.

    Under torch.distributed every process calls this, and only the first is given a workspace.
    """
    keep_freed_memory()
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    recipe = model.recipe(len(split))
    steps = schedule.steps or recipe.steps
    step, run_step = prepare_step(model, recipe, distributed=world > 1)
    batches = Batches(
        split, schedule.batch_size, model.noise_size, schedule.seed, model.device, rank, world, recipe.choose_rows
    )
    journal = _Journal(model, step, workspace, fingerprint)
    for first in range(journal.restore(), steps, LOG_STEPS):
        rows = []
        for number in range(first, min(first + LOG_STEPS, steps)):
            with span("batch"):
                inputs = batches(number, number / steps)
            rows.append(run_step(*inputs).clone())
        losses = torch.stack(rows)
        if world > 1:
            dist.all_reduce(losses.div_(world))
        journal.record(losses.cpu())
        if callback:
            callback(Progress(first + len(rows), steps, dict(zip(step.names, losses.mean(0).tolist(), strict=True))))
    model.zero_grad()
    model.eval()
    return journal.earlier_seconds


class _Journal:
    """Checks each step's losses and appends them to a file, and now and then saves everything."""

    def __init__(self, model: ConceptModel, step: Step, workspace: Path | None, fingerprint: str) -> None:
        self._model, self._step, self._workspace, self._fingerprint = model, step, workspace, fingerprint
        self._done, self.earlier_seconds, self._started = 0, 0.0, time.monotonic()
        self._due = self._started + CHECKPOINT_SECONDS

    def restore(self) -> int:
        """The number of steps already done."""
        self._done, self.earlier_seconds, tensors = from_first_process(self._read_checkpoint())
        if self._done:
            self._model.load_state_dict(_under("model.", tensors))
            optimiser = self._step.optimiser
            for i, parameter in enumerate(self._parameters()):
                optimiser.state[parameter] = {
                    k: x.to(parameter.device) for k, x in _under(f"adam.{i}.", tensors).items()
                }
        if self._workspace:
            with (self._workspace / LOSSES).open("r+b") as file:
                file.truncate(sum(len(file.readline()) for _ in range(self._done + 1)) if self._done else 0)
        return self._done

    def record(self, losses: Tensor) -> None:
        names = self._step.names
        for row, column in (~losses.isfinite()).nonzero()[:1].tolist():
            value = "NaN" if losses[row, column].isnan() else "infinite"
            raise TrainingError(f"the loss turned {value} at step {self._done + row + 1}, in its {names[column]} term")
        first, self._done = self._done + 1, self._done + len(losses)
        if not self._workspace:
            return
        with (self._workspace / LOSSES).open("a") as file:
            if first == 1:
                print("step", *names, sep=",", file=file)
            for number, row in enumerate(losses.tolist(), first):
                print(number, *(f"{value:.6g}" for value in row), sep=",", file=file)
        if (start := time.monotonic()) >= self._due:
            self._write_checkpoint(self._workspace / CHECKPOINT)
            # A large model is saved less often, so that saving stays a small share of the time.
            self._due = start + max(CHECKPOINT_SECONDS, 20 * (time.monotonic() - start) * bool(CHECKPOINT_SECONDS))

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self._step.optimiser.param_groups for parameter in group["params"]]

    def _write_checkpoint(self, path: Path) -> None:
        tensors = {f"model.{name}": x for name, x in self._model.state_dict().items()}
        for i, parameter in enumerate(self._parameters()):
            tensors |= {f"adam.{i}.{name}": x for name, x in self._step.optimiser.state[parameter].items()}
        seconds = self.earlier_seconds + time.monotonic() - self._started
        metadata = {"step": str(self._done), "seconds": str(seconds), "fingerprint": self._fingerprint}
        save_tensors(tensors, path, metadata)

    def _read_checkpoint(self) -> tuple[int, float, dict[str, Tensor]]:
        if not self._workspace or not (path := self._workspace / CHECKPOINT).exists():
            return 0, 0, {}
        try:
            with safetensors.safe_open(path, "pt") as file:
                if file.metadata()["fingerprint"] != self._fingerprint:
                    raise InputError(f"{path} was made with other data or settings; repeat the first command")
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                return int(file.metadata()["step"]), float(file.metadata()["seconds"]), tensors
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}); start again with --overwrite") from None


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
