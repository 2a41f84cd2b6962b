"""The scores as people read them: each with its meaning and its best value, in tables."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from cvae_fast.causal.variables import Categorical, Variable
from cvae_fast.models.interface import ConceptModel
from cvae_fast.scoring.edits import CYCLES

_LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {x: f"{{{x}}}" for x in "[]*"} | {x: f"${x}$" for x in "<>|"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"±": r"$\pm$", "→": r"$\rightarrow$"}


class Score(NamedTuple):
    key: str  # in the scores, with a dot for each step inwards
    heading: str
    best: str
    meaning: str
    style: str = "z.2f"

    def of(self, scores: Any) -> Any:
        for part in self.key.split("."):
            scores = scores and scores.get(part)
        return scores

    def text(self, value: Any) -> str:
        return "-" if pd.isna(value) else value if isinstance(value, str) else format(value, self.style)


class Table(NamedTuple):
    title: str
    values: pd.DataFrame  # as they are, with the rows' names in the first column
    text: pd.DataFrame  # rounded
    scores: Sequence[Score] = ()  # those that need explaining

    @classmethod
    def of(cls, title: str, heading: str, names: list[str], rows: list[Any], scores: Sequence[Score]) -> "Table":
        """Without the scores that no row has."""
        shown = [score for score in scores if any(score.of(row) is not None for row in rows)]
        values = pd.DataFrame({heading: names} | {x.heading: [*map(x.of, rows)] for x in shown})
        return cls(title, values, values.assign(**{x.heading: values[x.heading].map(x.text) for x in shown}), shown)

    def latex(self) -> str:
        return latex_of([[*self.text.columns], *self.text.to_numpy().tolist()])


_FIRST, _LAST = CYCLES
_FOR_EACH_CONCEPT = {
    "Reading concepts": (
        Score(
            "error",
            "error",
            "0",
            "The mean absolute error, in the label's units; for a class, the fraction wrong.",
            ".3g",
        ),
        Score("range", "range", "", "That of the training labels, to set the error against."),
        Score("accuracy", "accuracy", "1", "The fraction of pictures whose level is read rightly."),
        Score("f1", "F1", "1", "The mean F1 over the levels. Always naming the commonest scores under 0.5."),
        Score("mic", "MIC", "its ceiling", "How much the value read says of the label, in any way.", ".1f"),
        Score("mic_ceiling", "ceiling", "", "The MIC of the label itself. It is low for a rare level.", ".1f"),
        Score("tic", "TIC", "100", "Like MIC, but averaged over grids of every size.", ".1f"),
    ),
    "Setting concepts": (
        Score("obeyed", "obeyed", "1", "How far the judge sees the concept move to its target. No edit scores 0."),
        Score("judge_skill", "judge's skill", "1", "How well the judge reads real pictures. Guessing scores 0."),
        Score(
            "effectiveness",
            "effectiveness",
            "0",
            "How far the concept and its effects land from their targets, in deviations of the labels.",
        ),
        Score(
            "minimality", "minimality", "0", "The most that any other concept moves, in deviations, divided by obeyed."
        ),
        Score(
            "error_ratio",
            "error ratio",
            "0",
            "The squared error against a simulator's picture or a true pair. No edit scores 1.",
            ".3f",
        ),
    ),
    "The edited pictures": (
        Score(
            "sharpness",
            "sharpness",
            "1",
            "Fine detail where the picture changes, over that of real ones. Less is blur; more is noise.",
        ),
        Score("seams", "seams", "0", "How much more of the edges are abrupt and straight, as around blocks."),
        Score(
            "novelty",
            "novelty",
            "1",
            "How far changed patches lie from real ones, over how far real patches do. Ghosts and blots raise it.",
        ),
        Score(
            f"reversibility.{_FIRST}",
            "reversibility",
            "0",
            "What is left of an edit once the concept is set back, as a fraction of it.",
        ),
        Score(f"reversibility.{_LAST}", f"after {_LAST}", "0", f"Reversibility after {_LAST} such cycles."),
    ),
}
_FOR_THE_MODEL = (
    Score("psnr", "PSNR", "higher", "Of reconstructions, in dB.", ".1f"),
    Score(
        f"composition.{_FIRST}",
        "composition",
        "0",
        "The mean change in a pixel, of 0 to 1, from encoding and decoding.",
        ".4f",
    ),
    Score(f"composition.{_LAST}", f"composition after {_LAST}", "0", f"The same after {_LAST} such cycles.", ".4f"),
    Score("mcc", "MCC", "1", "The mean correlation of each label with the concept that is matched to it.", ".3f"),
    Score("dci.disentanglement", "DCI disentanglement", "1", "Each concept tells of one label.", ".3f"),
    Score("dci.completeness", "DCI completeness", "1", "Each label is told by one concept.", ".3f"),
    Score("dci.informativeness", "DCI informativeness", "1", "The labels' variance that the concepts explain.", ".3f"),
    Score(
        "frechet.samples", "Fréchet, samples", "lower", "The distance of new pictures' features from held-out ones'."
    ),
    Score("frechet.counterfactuals", "Fréchet, edits", "lower", "The same for the edits of concepts that are obeyed."),
    Score("frechet.real", "Fréchet, real", "", "The same for training pictures: the distance that chance gives."),
)


def tables_of(model: ConceptModel, scores: dict[str, Any]) -> list[Table]:
    ranges = map(_range_of, model.variables, model.units.low.tolist(), model.units.high.tolist())
    rows = [own | {"range": text} for own, text in zip(scores["concepts"].values(), ranges, strict=True)]
    tables = [Table.of(title, "concept", model.concepts, rows, every) for title, every in _FOR_EACH_CONCEPT.items()]
    shown = [score for score in _FOR_THE_MODEL if score.of(scores) is not None]
    values = pd.DataFrame({"score": [x.heading for x in shown], "value": [x.of(scores) for x in shown]})
    whole = Table("The whole model", values, values.assign(value=[x.text(x.of(scores)) for x in shown]), shown)
    return [table for table in (*tables, whole) if table.scores]


def _range_of(variable: Variable, low: float, high: float) -> str:
    if isinstance(variable, Categorical):
        return f"{len(variable.levels)} classes"
    return f"{variable.text_of(low)} to {variable.text_of(high)}"


def headline(scores: dict[str, Any]) -> str:
    obeyed = "" if scores["obeyed"] is None else f"obeyed {scores['obeyed']:.2f}  "
    ranks = "" if scores["mic"] is None else "MIC {mic:.1f} of {mic_ceiling:.1f}  TIC {tic:.1f}  ".format(**scores)
    return f"{obeyed}{ranks}PSNR {scores['psnr']:.1f} dB  on {scores['test_images']} held-out images"


def describe(model: ConceptModel, scores: dict[str, Any]) -> str:
    """For a terminal, with the doubts last."""
    texts = (table.text for table in tables_of(model, scores))
    tables = [text.set_index(text.columns[0]).rename_axis(index=None).to_string() for text in texts]
    doubts = "".join(f"\n- {doubt}" for doubt in scores["doubts"])
    return "\n\n".join([*tables, headline(scores), f"Doubts:{doubts}" if doubts else "No check raised a doubt."])


def latex_of(rows: Sequence[Sequence[str]]) -> str:
    """A tabular whose first row is its heading. Every cell stays text."""
    heading, *body = (
        " & ".join(re.sub(r"\s+", " ", cell).translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in rows
    )
    start = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([start, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}", ""])
