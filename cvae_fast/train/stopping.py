"""Ends training before it harms pictures that it has not seen."""

import math

import torch
from torch import Tensor, nn

from cvae_fast.data.dataset import Data
from cvae_fast.models.recipe import Recipe
from cvae_fast.train.devices import from_first_process

# Validation takes a tenth of the pictures, up to `most`, and about `checks` looks. Training stops after a quarter
# of its steps without a new best, if it also fits its own pictures `gap` times as well. The best weights are from a
# time of high learning rates, so they go through the rest of the schedule, in `winding_up` times their steps.
STOPPING = {"most": 128, "checks": 30, "patience": 0.25, "gap": 1.3, "winding_up": 0.5, "tolerance": 1.03}


def held_back(data: Data, wanted: bool) -> tuple[Tensor, Tensor]:
    """The rows of `data.train` to train on, and the pictures to validate on: the data's own, or else the least
    labelled. Never those of the test part."""
    rows, most = data.train.by_labels(), int(STOPPING["most"]) * wanted
    if data.validation:
        return rows.sort().values, data.validation.sample(most)[0]
    kept = len(rows) - min(most, len(rows) // 10)
    return rows[:kept].sort().values, data.train.take(rows[kept:])[0]


@torch.no_grad()
def error_on(images: Tensor, model: nn.Module, recipe: Recipe) -> float:
    assert recipe.error
    model.eval()
    return from_first_process(recipe.error(images).item()) if len(images) else math.inf


class Stopping:
    """Sets the pace of a recipe. `state` holds the best weights so far, and what else a checkpoint needs."""

    def __init__(self, model: nn.Module, recipe: Recipe, validation: Tensor, training: Tensor) -> None:
        self._model, self._recipe, self._validation, self._training = model, recipe, validation, training
        self.state = {
            # The latest and the least error, and the steps at which they were seen.
            "errors": torch.tensor([math.inf, math.inf, 0, 0], dtype=torch.float64),
            # From the first of these steps to the second, the schedule is followed from its third step to its end.
            "stretch": torch.tensor([0, recipe.steps, 0]),
        }

    @property
    def end(self) -> int:
        return int(self.state["stretch"][1])

    def progress_at(self, step: int) -> float:
        start, end, skipped = self.state["stretch"].tolist()
        return (skipped + (self._recipe.steps - skipped) * (step - start) / (end - start)) / self._recipe.steps

    def observe(self, done: int) -> None:
        steps, (_, least, last_look, best_step) = self._recipe.steps, self.state["errors"].tolist()
        early = self.state["stretch"][0] or done - last_look < min(last_look, steps / STOPPING["checks"])
        if (early and done < self.end) or not len(self._validation):
            return
        if (error := self._error(self._validation)) < least:
            least, best_step = error, done
            self.state |= {f"weights.{name}": x.clone() for name, x in self._model.state_dict().items()}
        self.state["errors"] = torch.tensor([error, least, done, best_step], dtype=torch.float64)
        stalled = done < self.end and done - best_step >= STOPPING["patience"] * steps
        if stalled and error > STOPPING["gap"] * self._error(self._training):
            end = min(steps, done + math.ceil(STOPPING["winding_up"] * best_step))
            self.state["stretch"] = torch.tensor([done, end, int(best_step)])
            self._go_back()

    def keep_best(self) -> None:
        latest, least, *_ = self.state["errors"].tolist()
        if latest > STOPPING["tolerance"] * least:
            self._go_back()

    def _go_back(self) -> None:
        self._model.load_state_dict({name[8:]: x for name, x in self.state.items() if name.startswith("weights.")})

    def _error(self, images: Tensor) -> float:
        return error_on(images, self._model, self._recipe)
