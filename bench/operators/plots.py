"""Results as pictures."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from bench.operators.cases import NAMES
from bench.operators.tables import Record, seconds, speed_up


def _colour(record: Record) -> str:
    return f"C{NAMES.index(record['operator'])}"


def speed_ups(records: Sequence[Record]) -> Figure:
    figure = Figure((7.5, 1 + 0.19 * len(records)), layout="constrained")
    axes = figure.subplots()
    ratios = np.array([speed_up(record) for record in records])
    axes.barh([record["point"] for record in records], ratios - 1, left=1, color=[*map(_colour, records)])
    axes.axvline(2, color="0.3", linestyle=":")
    axes.set(xscale="log", xlabel="times as fast as the best rival, forward + backward", ylim=(len(records), -1))
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50) if min(1, ratios.min()) <= tick <= 1.3 * ratios.max()]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.tick_params(axis="y", labelsize=7.5)
    return figure


def roofline(records: Sequence[Record]) -> Figure:
    figure = Figure((7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for operator in NAMES:
        if own := [record for record in records if record["operator"] == operator]:
            flops, traffic = np.array([(r["both"]["flops"], r["both"]["traffic"]) for r in own]).T
            axes.scatter(flops / traffic, flops / [*map(seconds, own)] / 1e9, color=_colour(own[0]), label=operator)
    peak, bandwidth = np.max([record["both"]["ceilings"] for record in records], axis=0)
    intensity = np.geomspace(0.1, 1000, 200)
    axes.plot(intensity, np.minimum(peak, bandwidth * intensity) / 1e9, color="0.3", label="roof, all threads")
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="GFLOP/s, forward + backward")
    axes.legend()
    return figure
