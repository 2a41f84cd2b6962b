"""`encode`, `sample`, and `intervene` on whole folders. Each holds one batch of pictures at a time."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from cvae_fast.cli.progress import Bar
from cvae_fast.data.export import SHEET, Batch, write_folder, write_rows
from cvae_fast.data.streaming import PictureFiles
from cvae_fast.errors import InputError, check_seed
from cvae_fast.files import replacing
from cvae_fast.models.interface import ConceptModel

Settings = Sequence[dict[str, float]]


def encode(model: ConceptModel, paths: Sequence[Path], out: Path | None, overwrite: bool) -> None:
    """Without `out`, to stdout."""
    if out and (out.suffix.lower() != ".csv" or out.is_dir()):
        raise InputError(f"{out}: --out must be a file that ends in .csv")
    if out and out.exists() and not overwrite:
        raise InputError(f"{out} already exists; choose another name, or ask to overwrite it (--overwrite)")
    files = PictureFiles(paths)
    with ExitStack() as stack:
        sheet = sys.stdout
        if out:
            out.parent.mkdir(parents=True, exist_ok=True)
            sheet = stack.enter_context(stack.enter_context(replacing(out)).open("w", encoding="utf-8", newline=""))
        batches = _counted(files.batches(model.preparation, model.chunk_size), len(files.names))
        for number, (names, images) in enumerate(batches):
            write_rows(names, model.table(model.encode(images)), sheet, header=not number)
    if out:
        print(f"wrote {len(files.names)} rows to {out}")


def intervene(model: ConceptModel, paths: Sequence[Path], settings: Settings, out: Path) -> None:
    """Several settings get a numbered folder each."""
    files = PictureFiles(paths)

    def batches() -> Iterator[Batch]:
        for names, images in files.batches(model.preparation, model.chunk_size):
            for number, setting in enumerate(settings, 1):
                result, folder = model.counterfactual(images, setting), f"{number}/" * (len(settings) > 1)
                yield Batch([folder + name for name in names], result.images, model.table(result.values))

    _write(batches(), len(files.names) * len(settings), out)


def sample(model: ConceptModel, count: int, settings: Settings, seed: int, out: Path) -> None:
    """Several settings take turns."""
    check_seed(seed)
    generator = torch.Generator().manual_seed(seed)

    def batches() -> Iterator[Batch]:
        for first in range(0, count, model.chunk_size):
            numbers = range(first, min(count, first + model.chunk_size))
            do = {name: [settings[i % len(settings)][name] for i in numbers] for name in settings[0]}
            result = model.sample(len(numbers), do, generator)
            yield Batch(
                [f"sample-{i:0{len(str(count))}}.png" for i in numbers], result.images, model.table(result.values)
            )

    _write(batches(), count, out)


def _write(batches: Iterable[Batch], total: int, out: Path) -> None:
    print(f"wrote {write_folder(_counted(batches, total), out)} images and {SHEET} to {out}")


def _counted[Named: (tuple[list[str], torch.Tensor], Batch)](batches: Iterable[Named], total: int) -> Iterator[Named]:
    with Bar() as bar:
        done = 0
        bar.show(f"0/{total} images", 0, total)
        for batch in batches:
            yield batch
            done += len(batch[0])
            bar.show(f"{done}/{total} images", done, total)
