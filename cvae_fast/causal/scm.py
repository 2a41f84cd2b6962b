"""`SCM`: the structural causal model as users meet it, with DataFrames in and out."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import safetensors
import torch
from torch import Tensor

from cvae_fast.causal import discovery, effects
from cvae_fast.causal.discovery.columns import check_columns
from cvae_fast.causal.discovery.regression import Mechanism
from cvae_fast.causal.fitting import fit_labels
from cvae_fast.causal.frames import Frame, check_table
from cvae_fast.causal.graph import Edges, Graph, Knowledge
from cvae_fast.causal.interventions import Settings as Do
from cvae_fast.causal.interventions import settings_of, table_of
from cvae_fast.causal.kinds import Kinds, read_labels
from cvae_fast.causal.mechanisms import Lines
from cvae_fast.causal.settings import Settings
from cvae_fast.causal.structure import StructuralModel
from cvae_fast.causal.variables import Categorical, Level, Variable, from_record, levels_of
from cvae_fast.errors import InputError, check_choice, check_seed, position_of
from cvae_fast.files import check_replaceable, save_tensors

_FORMAT, _SIGNATURE = 1, "cvae-fast SCM"


class Effect(NamedTuple):
    """With its 95% interval."""

    estimate: float
    low: float
    high: float


class SCM(StructuralModel):
    """`SCM.fit` makes one from a table, and a CausalVAE has one as `model.scm`. docs/tables.md has the method."""

    @classmethod
    def fit(
        cls,
        table: pd.DataFrame,
        graph: Edges | Graph | None = None,
        seed: int = 0,
        *,
        require: Edges = (),
        forbid: Edges = (),
        tiers: Iterable[Iterable[str]] = (),
        mechanism: Mechanism = "nonlinear",
        kinds: Kinds | None = None,
    ) -> Self:
        """Every column is a concept, and an empty cell is unknown. Without a `graph`, it discovers one."""
        check_table(table)
        check_choice("mechanism", mechanism, Mechanism)
        check_seed(seed)
        labels = read_labels(table, kinds)
        names = [variable.name for variable in labels.variables]
        knowledge = Knowledge.of(names, require, forbid, tiers, graph)
        if graph is None:
            found = discovery.learn(labels, knowledge, mechanism, seed)
        else:
            check_columns(labels.values, names, allow_twins=True)
            found = _graph_of(names, [(names[j], names[i], {}) for j, i in np.argwhere(knowledge.required)])
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(seed)
            scm = cls(labels.variables, found, mechanism == "linear", Settings.for_rows(len(table)))
            scm.coding.units.calibrate(values := torch.from_numpy(labels.values))
            fit_labels(scm, values)
        return scm

    @property
    def variables(self) -> list[Variable]:
        return self.coding.variables

    @property
    def concepts(self) -> list[str]:
        return list(self.graph)

    @property
    def levels(self) -> dict[str, list[Level]]:
        return levels_of(self.variables)

    def noise(self, table: pd.DataFrame) -> pd.DataFrame:
        """Each concept's ε, in its own units if it is continuous. It is NaN where it or a parent is unknown."""
        frame = Frame(table, self.variables)
        parts = (self.noise_in_units(self.coding.states_of(rows)).cpu() for _, rows in self._chunks(frame))
        return frame.of_concepts(torch.cat([*parts]).numpy())

    def counterfactual(self, table: pd.DataFrame, do: Do) -> pd.DataFrame:
        """The rows as they would be with the concepts in `do` set, each to one value or to one for each row.
        An unknown cell stays unknown, and other columns stay as they are."""
        frame = Frame(table, self.variables)
        settings, shifts = settings_of(do, self.variables, len(table)), torch.empty(frame.numbers.shape)
        chosen = torch.tensor([i in settings for i in range(len(self.variables))], device=self.rows.device)
        for rows, labels in self._chunks(frame):
            states = self.completed(self.coding.states_of(labels))
            result = self.intervene(states, chosen[None], self._states_set(settings, rows, len(states)))
            shifts[:, rows] = (result - states).T
        changed, scales = dict(settings), self.coding.units.scale.tolist()
        for i in self.descendants([*settings]) - settings.keys():
            old, shift, variable = frame.numbers[i], shifts[i].numpy(), self.variables[i]
            if variable.levels:
                moved = (variable.positions(old) + shift.astype(np.intp)).clip(0, len(variable.levels) - 1)  # type: ignore[attr-defined]
                changed[i] = np.where(np.isnan(old), old, variable.numbers[moved])
            else:
                changed[i] = old + np.float64(scales[i]) * shift
        return frame.with_numbers(changed)

    def sample(self, count: int, do: Do | None = None, seed: int | None = None) -> pd.DataFrame:
        """New rows, from the distribution in which the concepts in `do` are set."""
        if count < 0:
            raise InputError(f"count must not be negative, got {count}")
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        settings, n = settings_of(do or {}, self.variables, count), len(self.variables)
        chosen = torch.tensor([i in settings for i in range(n)], device=self.rows.device)
        values = torch.empty(count, n, dtype=torch.float64)
        for first in range(0, count, self.chunk_rows):
            part = values[rows := slice(first, first + self.chunk_rows)]
            uniform = torch.rand(part.shape, generator=generator).to(chosen.device)
            part.copy_(self.coding.labels_of(self.draw(uniform, chosen, self._states_set(settings, rows, len(part)))))
        for i, numbers in settings.items():
            values[:, i] = torch.from_numpy(numbers)
        return table_of(values, self.variables)

    def effect(self, cause: str, outcome: str, start: Level, end: Level, seed: int = 0) -> Effect:
        """The mean change in `outcome` when `cause` is set to `end` and not to `start`. For a binary outcome in
        words or as 0 and 1, that is the change in the second level's probability."""
        first, last = (position_of(str(name), self.concepts) for name in (cause, outcome))
        if isinstance(self.variables[last], Categorical):
            raise InputError(f"{outcome!r} is categorical, so it has no mean; compare two samples")
        settings = [settings_of({cause: value}, self.variables, 1) for value in (start, end)]
        if last not in self.descendants([first]):
            return Effect(*[float(settings[1][first][0] - settings[0][first][0]) * (first == last)] * 3)
        values = [self._states_set(each, slice(1), 1) for each in settings]
        estimate, reach = effects.average_effect(self, first, last, values, torch.Generator().manual_seed(seed))
        return Effect(estimate, estimate - reach, estimate + reach)

    def save(self, path: str | Path) -> None:
        """Writes one safetensors file, which holds none of the table's rows. It replaces only another such file."""
        if (path := Path(path)).is_dir():
            raise InputError(f"{path} is a folder; name a file, such as {path / 'scm.safetensors'}")
        check_replaceable(path, _SIGNATURE, "saving")
        record = {
            "format": _FORMAT,
            "variables": [variable.record() for variable in self.variables],
            "edges": [*self.graph.edges(data=True)],
            "linear": isinstance(self.mechanisms, Lines),
            "settings": asdict(self.settings),
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        save_tensors(self.state_dict(), path, {_SIGNATURE: json.dumps(record)})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                record = json.loads(file.metadata()[_SIGNATURE])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if record["format"] > _FORMAT:
                raise ValueError(f"it has the newer format {record['format']}; upgrade cvae-fast")
            variables = [*map(from_record, record["variables"])]
            graph = _graph_of([variable.name for variable in variables], record["edges"])
            scm = cls(variables, graph, record["linear"], Settings(**record["settings"]))
            scm.load_state_dict(tensors)
        except (OSError, KeyError, TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} cannot be opened as an SCM: {' '.join(str(error).split())[:300]}") from None
        return scm

    def _chunks(self, frame: Frame) -> Iterator[tuple[slice, Tensor]]:
        labels = torch.from_numpy(frame.numbers).T
        for first in range(0, max(1, len(labels)), self.chunk_rows):
            yield (rows := slice(first, first + self.chunk_rows)), labels[rows].to(self.rows.device)

    def _states_set(self, settings: dict[int, np.ndarray], rows: slice, count: int) -> Tensor:
        """`[count,n]`, with zeros for the concepts that are not set."""
        states, units = torch.zeros(count, len(self.variables)), self.coding.units
        for i, numbers in settings.items():
            own = (
                self.discrete[i].positions(numbers[rows])
                if i in self.discrete
                else (numbers[rows] - units.centre[i].item()) / units.scale[i].item()
            )
            states[:, i] = torch.from_numpy(own)
        return states.to(self.rows.device)


def _graph_of(names: list[str], edges: list[tuple[str, str, dict[str, object]]]) -> Graph:
    graph = Graph()
    graph.add_nodes_from(names)
    graph.add_edges_from(map(tuple, edges))  # type: ignore[arg-type]
    return graph
