"""Any number of picture files, a batch at a time."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cvae_fast.data.archive import Archive
from cvae_fast.data.folders import picture_in
from cvae_fast.data.pixels import SUFFIXES, opened
from cvae_fast.data.preparation import Preparation
from cvae_fast.data.source import Piece, Source, batch_of
from cvae_fast.errors import InputError, raise_together

_UNDECODED = re.compile("[\udc80-\udcff]")  # how Python keeps the stray bytes of a file's name


def holds_many(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".zip"


class PictureFiles:
    """Those in some files, folders and zips. Their `names` are their paths from the folder that holds them all."""

    def __init__(self, paths: Sequence[Path]) -> None:
        places = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (a link keeps its own name)
        root = os.path.commonpath([place if holds_many(place) else place.parent for place in places])
        self._files: dict[str, tuple[Archive, str] | Path] = {}
        for path, place in zip(paths, places, strict=True):
            if not path.exists():
                raise InputError(f"{path} does not exist")
            if not holds_many(path):
                self._files[place.relative_to(root).as_posix()] = path
                continue
            archive = Archive(path)
            if not (names := archive.named(*SUFFIXES) or archive.named(".npy")):
                raise InputError(f"{path} holds no images, such as .png, .jpg or .tif files")
            # A zip's names may start at the root of the disk, and ours must not lead out of a folder.
            self._files |= {(place.relative_to(root) / x.lstrip("/")).as_posix(): (archive, x) for x in names}
        self.names = list(self._files)
        raise_together([f"the name {x!a} is not UTF-8; rename it" for x in self.names if _UNDECODED.search(x)])

    def batches(self, preparation: Preparation, size: int) -> Iterator[tuple[list[str], Tensor]]:
        """Names, and uint8 pictures. The first that cannot be read ends it."""
        source, problems = Source(len(self.names), len(self.names), self._open, parallel=True), list[str]()
        groups = source.visit(range(source.pieces), lambda piece: preparation(batch_of(piece))[0], problems)
        pictures = (picture for group in groups for picture in group)
        for first in range(0, len(self.names), size):
            batch = [*islice(pictures, size)]
            raise_together(problems)
            yield self.names[first : first + size], torch.from_numpy(np.stack(batch))

    def _open(self, row: int) -> AbstractContextManager[Piece]:
        file = self._files[self.names[row]]
        return opened(file, file) if isinstance(file, Path) else picture_in(*file)
