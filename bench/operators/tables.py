"""Results as Markdown."""

import statistics
from collections.abc import Sequence
from typing import Any

Record = dict[str, Any]

_COLUMNS = (
    "point",
    "ours, µs",
    "best rival, µs",
    "speed-up",
    "forward only",
    "share of floor",
    "peak MB, ours / rival",
)
HEADER = f"| {' | '.join(_COLUMNS)} |\n|---|{'--:|' * (len(_COLUMNS) - 1)}"
_NOISE = 0.1


def seconds(record: Record, which: str = "both", who: str = "auto") -> float:
    return record[which]["times"][who][0]


def speed_up(record: Record, which: str = "both") -> float:
    return seconds(record, which, record[which]["rival"]) / seconds(record, which)


def share_of_floor(record: Record) -> float:
    return record["both"]["floor"] / seconds(record)


def _time(record: Record, who: str) -> str:
    median, spread = record["both"]["times"][who]
    return f"{median * 1e6:,.0f} ±{spread / 2:.0%}"


def row(record: Record) -> str:
    rival = record["both"]["rival"]
    memory = [record["bytes"][name.split(",")[0]] / 1e6 for name in ("auto", rival)]
    cells = [
        record["point"],
        _time(record, "auto"),
        f"{_time(record, rival)} {rival}",
        f"{speed_up(record):.1f}×",
        f"{speed_up(record, 'forward'):.1f}×",
        f"{share_of_floor(record):.0%}",
        "{:.1f} / {:.1f}".format(*memory),
    ]
    backends = [f"{name} {_time(record, name)}" for name in ("cuda", "triton") if name in record["both"]["times"]]
    cells[1] += f" ({', '.join(backends)})" if backends else ""
    return f"| {' | '.join(cells)} |"


def _mean(records: Sequence[Record]) -> str:
    return f"{statistics.geometric_mean(map(speed_up, records)):.2f}×"


def summary(records: Sequence[Record]) -> str:
    worst = min(records, key=speed_up)
    short = [r["point"] for r in records if speed_up(r) < 1 or (speed_up(r) < 2 and share_of_floor(r) < 1 / 1.3)]
    names = dict.fromkeys(record["operator"] for record in records)
    means = (f"{name} {_mean([r for r in records if r['operator'] == name])}" for name in names)
    return (
        f"Forward + backward over {len(records)} points: geometric mean {_mean(records)} ({', '.join(means)}), "
        f"least {speed_up(worst):.2f}× ({worst['point']}).\n"
        f"Neither twice the rival nor within 1.3× of the floor: {'; '.join(short) or 'none'}."
    )


def regressions(records: Sequence[Record], earlier: Sequence[Record]) -> list[str]:
    """The points that are slower both in time and against their rival, which a busy machine alone would not cause."""
    before = {record["point"]: record for record in earlier}
    return [
        f"{new['point']}: {seconds(old) * 1e6:,.0f} -> {seconds(new) * 1e6:,.0f} µs, "
        f"{speed_up(old):.1f}× -> {speed_up(new):.1f}×"
        for new in records
        if (old := before.get(new["point"]))
        and min(seconds(new) / seconds(old), speed_up(old) / speed_up(new)) > 1 + _NOISE
    ]
