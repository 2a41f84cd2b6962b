"""What a user should distrust in a run."""

from typing import Any

from cvae_fast.causal.graph import doubt_about, edge_records
from cvae_fast.models.interface import ConceptModel
from cvae_fast.scoring.evaluate import deviations

# In deviations of the labels. A decoder that ignores a concept scores about 1.2 on effectiveness.
_POOR_READING, _POOR_EFFECTIVENESS, _POOR_MINIMALITY = 0.3, 0.3, 0.25
_POOR_PSNR = 20


def doubts(model: ConceptModel, scores: dict[str, Any]) -> list[str]:
    """What the user should distrust, in plain statements."""
    found = [
        f"The edge {edge['cause']} → {edge['effect']}: "
        + (f"it was given, and is {doubt}." if edge["given"] else f"{doubt}. If you know, require or forbid it.")
        for edge in edge_records(model.graph)
        if (doubt := doubt_about(edge))
    ]
    for (name, own), deviation in zip(scores["concepts"].items(), deviations(model).tolist(), strict=True):
        if own["error"] is None:
            found.append(f"{name} has no held-out labels, so nothing shows that it is read correctly.")
        elif own["error"] > _POOR_READING * deviation:
            found.append(
                f"{name} is read poorly: off by {own['error']:.3g} on average, with a deviation of {deviation:.3g}."
            )
        if own["effectiveness"] > _POOR_EFFECTIVENESS:
            found.append(
                f"The decoder does not obey {name} well: results land {own['effectiveness']:.2f} deviations off."
            )
        if (own["minimality"] or 0) > _POOR_MINIMALITY:
            found.append(
                f"Setting {name} moves concepts that it does not cause, by {own['minimality']:.2f} deviations."
            )
    if scores["psnr"] < _POOR_PSNR:
        found.append(f"Pictures are reconstructed only roughly, at {scores['psnr']:.1f} dB.")
    return found
