"""The training loop that every model shares: logging, validation, checkpoints and resuming."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from cvae_fast.branching import can_branch
from cvae_fast.data.dataset import Data
from cvae_fast.errors import TrainingError
from cvae_fast.files import CHECKPOINT, LOSSES
from cvae_fast.models.interface import ConceptModel
from cvae_fast.models.recipe import Recipe
from cvae_fast.profiling import span
from cvae_fast.train.adjusting import adjusted
from cvae_fast.train.batches import Batches
from cvae_fast.train.checkpoints import Position, read_checkpoint, restore, write_checkpoint
from cvae_fast.train.devices import from_first_process, share_weights
from cvae_fast.train.journal import Journal
from cvae_fast.train.optimisers import Optimisers
from cvae_fast.train.step import prepare_step
from cvae_fast.train.stopping import Stopping, error_on, held_back

LOG_STEPS = 50
CHECKPOINT_SECONDS = 10.0


class Progress(NamedTuple):
    step: int  # how many are done
    steps: int  # how many are planned so far
    losses: dict[str, float]  # means since the last call


Callback = Callable[[Progress], None]


@dataclass(frozen=True)
class Schedule:
    """What the user asked for. None leaves it to the method."""

    seed: int
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    loss_weights: dict[str, float] | None = None


class Trainer:
    """Trains a model in place, by one recipe after another. If `workspace` has a checkpoint, made with the same
    `fingerprint`, it goes on from there.

    Under torch.distributed every process has one, and only the first is given a workspace.
    """

    def __init__(
        self,
        model: ConceptModel,
        data: Data,
        schedule: Schedule,
        workspace: Path | None = None,
        fingerprint: str = "",
        callback: Callback | None = None,
    ) -> None:
        share_weights(model)
        self._model, self._data, self._schedule, self._callback = model, data, schedule, callback
        self._checkpoint, self._fingerprint = workspace and workspace / CHECKPOINT, fingerprint
        self._resumed, self._tensors = from_first_process(read_checkpoint(self._checkpoint, fingerprint))
        self._journal = Journal(workspace and workspace / LOSSES, self._resumed.logged)
        self._recipes_done, self._started = 0, time.monotonic()
        self._due = self._started + CHECKPOINT_SECONDS

    @property
    def earlier_seconds(self) -> float:
        """What training had taken before it was resumed."""
        return self._resumed.seconds

    def run(self, recipe: Recipe) -> None:
        schedule = self._schedule
        recipe = replace(recipe, batch_size=schedule.batch_size or recipe.batch_size)
        recipe = adjusted(recipe, schedule.learning_rate, schedule.loss_weights, is_first=not self._recipes_done)
        if self._recipes_done < self._resumed.recipe:
            restore(self._tensors, self._model)
        else:
            self._train(recipe)
        self._recipes_done += 1
        self._model.eval()

    def held_back_error(self, recipe: Recipe) -> float:
        return error_on(held_back(self._data, True)[1], self._model, recipe)

    def _train(self, recipe: Recipe) -> None:
        model = self._model
        rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        rows, validation = held_back(self._data, bool(recipe.error))
        stopping = Stopping(model, recipe, validation, self._data.train.take(rows[: len(validation)])[0])
        optimisers, done = Optimisers(recipe, model.device, world > 1), 0
        if self._recipes_done == self._resumed.recipe and self._tensors:
            restore(self._tensors, model, optimisers, stopping)
            done, self._tensors = self._resumed.step, {}
        batches = Batches(self._data.train, rows, recipe, self._schedule.seed, model.device, rank, world)
        step, run_step = prepare_step(recipe, optimisers, batches, world > 1, can_branch(model))
        offset = self._journal.count - done
        while done < stopping.end:
            model.train()
            terms = []
            for number in range(done, min(done + LOG_STEPS - (offset + done) % LOG_STEPS, stopping.end)):
                with span("batch"):
                    inputs = batches.draw(offset + number, stopping.progress_at(number))
                terms.append(run_step(*inputs).clone())
            losses, done = torch.stack(terms), done + len(terms)
            if world > 1:
                dist.all_reduce(losses.div_(world))
            self._record(step.names, losses.cpu())
            stopping.observe(done)
            self._save_if_due(done, optimisers, stopping)
            if self._callback:
                means = dict(zip(step.names, losses.mean(0).tolist(), strict=True))
                self._callback(Progress(offset + done, offset + stopping.end + recipe.later_steps, means))
        stopping.keep_best()

    def _record(self, names: list[str], losses: Tensor) -> None:
        for row, column in (~losses.isfinite()).nonzero()[:1].tolist():
            value, step = "NaN" if losses[row, column].isnan() else "infinite", self._journal.count + row + 1
            raise TrainingError(f"the loss turned {value} at step {step}, in its {names[column]} term")
        self._journal.record(names, losses.tolist())

    def _save_if_due(self, done: int, optimisers: Optimisers, stopping: Stopping) -> None:
        if self._checkpoint and (start := time.monotonic()) >= self._due:
            seconds = self.earlier_seconds + start - self._started
            position = Position(self._recipes_done, done, self._journal.count, seconds)
            write_checkpoint(self._checkpoint, self._fingerprint, position, self._model, optimisers, stopping)
            # A large model is saved less often, so that saving stays a small fraction of the time.
            self._due = start + max(CHECKPOINT_SECONDS, 20 * (time.monotonic() - start) * bool(CHECKPOINT_SECONDS))
