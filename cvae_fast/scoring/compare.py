"""Several methods on one data set, over several seeds, as a table."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cvae_fast.data.dataset import Data
from cvae_fast.errors import InputError
from cvae_fast.files import METRICS, TABLE_DIGESTS, TABLES, write_json, write_text
from cvae_fast.models import methods
from cvae_fast.runs.folder import read_config, read_scores
from cvae_fast.runs.workspace import check_destination
from cvae_fast.scoring.summary import latex_of

_COLUMNS = {  # the heading, and the decimals
    "mic": ("MIC", 1),
    "tic": ("TIC", 1),
    "obeyed": ("obeyed", 2),
    "cause_ratio": ("error ratio, causes", 3),
    "effect_ratio": ("error ratio, effects", 3),
    "psnr": ("PSNR", 1),
    "seconds": ("seconds", 0),
}


def compare(
    data: Data,
    folder: Path,
    chosen: Sequence[str],
    seeds: int,
    steps: int | None,
    train: Callable[[str, int, Path], None],
) -> pd.DataFrame:
    """A row of scores for each method and seed. Runs in `folder` are reused, and `train` makes the others."""
    for method in chosen:
        methods.named(method)
    runs = {(method, seed): folder / f"{method}-{seed}" for seed in range(seeds) for method in chosen}
    digest = data.digest
    missing = [
        (method, seed)
        for (method, seed), run in runs.items()
        if not _is_done(run, digest, method, {"seed": seed} | ({"steps": steps} if steps else {}))
    ]
    for method, seed in missing:
        train(method, seed, runs[method, seed])
    rows = [{"method": method, "seed": seed} | _scores_of(run, data) for (method, seed), run in runs.items()]
    return pd.DataFrame(rows).dropna(axis=1, how="all")


def _is_done(run: Path, digest: str, method: str, schedule: dict[str, int]) -> bool:
    if not run.exists():
        check_destination(run, overwrite=False)
        return False
    config = read_config(run)
    chosen = {key: value for key, value in config.get("training", {}).items() if value is not None}
    if [config.get("method"), chosen, config.get("digest")] != [method, schedule, digest]:
        raise InputError(f"{run} was trained on other data or with other settings; choose another folder with --out")
    if not (run / METRICS).exists():
        raise InputError(f"{run} was never scored; score it with: cvae-fast report {run}")
    return True


def _scores_of(run: Path, data: Data) -> dict[str, Any]:
    scores = read_scores(run)
    if data.scene:
        effects = {effect for _, effect in data.scene.edges}
        for key, names in (("cause_ratio", set(data.concepts) - effects), ("effect_ratio", effects)):
            scores[key] = np.mean([scores["concepts"][name]["error_ratio"] for name in sorted(names)])
    return {key: scores.get(key) for key in _COLUMNS}


def check_tables(folder: Path) -> None:
    """Refuses to go on if a table would replace a file that we did not write, or that someone has edited."""
    record = folder / TABLE_DIGESTS
    ours = json.loads(record.read_bytes()) if record.exists() else []
    for path in (folder / name for name in TABLES):
        if path.exists() and _digest(path.read_bytes()) not in ours:
            raise InputError(f"{path} is not as cvae-fast wrote it; move it, or choose another folder with --out")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_tables(scores: pd.DataFrame, folder: Path) -> str:
    """Writes the means and deviations as comparison.md, .csv and .tex, and returns the Markdown."""
    keys = [key for key in _COLUMNS if key in scores]
    summary = scores.groupby("method", sort=False)[keys].agg(["mean", "std"])
    rows = [["method", *(_COLUMNS[key][0] for key in keys)]]
    for method, row in summary.iterrows():
        cells = (" ± ".join(f"{x:.{_COLUMNS[key][1]}f}" for x in row[key].dropna()) for key in keys)
        rows.append([str(method), *cells])
    markdown = [f"| {' | '.join(row)} |" for row in rows]
    markdown.insert(1, "|---|" + "--:|" * len(keys))
    latex = latex_of(rows).splitlines()
    if matched := [str(name) for name in summary.index if methods.named(str(name)).unsupervised]:
        note = f"{', '.join(matched)}: latents were matched to concepts by the best assignment on training pictures."
        markdown, latex = [*markdown, "", note], [*latex, "", note]
    csv = summary.set_axis([f"{key}_{part}" for key in keys for part in ("mean", "deviation")], axis=1).to_csv()
    check_tables(folder)
    texts = ["\n".join(lines) + "\n" for lines in (markdown, latex, csv.splitlines())]
    # The earlier tables stay on record, in case we are stopped before all are replaced.
    earlier = [path.read_bytes() for name in TABLES if (path := folder / name).exists()]
    write_json([*map(_digest, [*earlier, *map(str.encode, texts)])], folder / TABLE_DIGESTS)
    for name, text in zip(TABLES, texts, strict=True):
        write_text(text, folder / name)
    return "\n".join(markdown)
