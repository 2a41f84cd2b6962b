"""The files that we write: their names, and how to write one without harm to any other."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from cvae_fast.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

CONFIG, WEIGHTS, METRICS, LOSSES = "config.json", "model.safetensors", "metrics.json", "losses.csv"
REPORT, INTERVENTIONS, CHECKPOINT = "report.html", "interventions.png", "checkpoint.safetensors"
RUN_FILES = (LOSSES, METRICS, REPORT, INTERVENTIONS, WEIGHTS, CONFIG)
UNFINISHED = ".partial"
TABLES = ("comparison.md", "comparison.tex", "comparison.csv")
TABLE_DIGESTS = ".comparison.json"
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`, with the same suffix, that takes its place if the block succeeds."""
    temporary = path.with_name(f".{os.getpid()}-{path.name}")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def is_empty(folder: Path) -> bool:
    """But for hidden files, such as a killed process leaves, and what a new volume holds."""
    return all(x.name.startswith(".") or x.name == "lost+found" for x in folder.iterdir())


@contextmanager
def filling(out: Path) -> Iterator[Path]:
    """A hidden folder whose contents appear in `out`, which must be new or empty, if the block succeeds."""
    if (existed := out.exists()) and (not out.is_dir() or not is_empty(out)):
        raise InputError(f"{out} already exists and is not empty; choose another place")
    out.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(dir=out, prefix=".") as temporary:
            yield Path(temporary)
            parts = [*Path(temporary).iterdir()]
            for part in (part for part in parts if (out / part.name).exists()):
                raise InputError(f"something else has written {out / part.name} meanwhile; choose another place")
            for part in parts:
                part.rename(out / part.name)
    except BaseException:
        if not existed:
            with suppress(OSError):
                out.rmdir()
        raise


def csv_of(table: "pd.DataFrame", header: bool = True) -> str:
    """A spreadsheet would run text such as =A1 as a formula, so it gets an apostrophe, which `unguarded` removes."""

    def guarded(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    table = table.apply(lambda column: column.map(guarded) if column.dtype.kind == "O" else column)
    return table.rename(columns=guarded).to_csv(index=False, header=header)


def unguarded(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell


def write_text(text: str, path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(content: Any, path: Path) -> None:
    write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", path)


def save_tensors(tensors: dict[str, Any], path: Path, metadata: dict[str, str] | None = None) -> None:
    import safetensors.torch  # and so torch, which the command line should not wait for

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


def check_replaceable(path: Path, signature: str, action: str = "--out") -> None:
    """Refuses a file that holds something, unless it holds the `signature` that ours do."""
    if path.is_file() and path.stat().st_size and signature.encode() not in path.read_bytes():
        raise InputError(
            f"{action} would overwrite {path}, which cvae-fast did not write; remove it, or choose another name"
        )


def written_by_us(folder: str, names: set[str]) -> set[str]:
    """Which of the `names` in a folder belong to a run or a comparison, and so are not data."""
    is_run = {CONFIG, WEIGHTS} <= names or (folder.endswith(UNFINISHED) and LOSSES in names)
    return names & {*(RUN_FILES if is_run else ()), *(TABLES if TABLE_DIGESTS in names else ())}
