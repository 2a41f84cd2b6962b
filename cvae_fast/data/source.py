"""Pictures that are not decoded yet, and a way to visit them all."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from PIL import Image

from cvae_fast.data.pixels import Pixels, pixels_of
from cvae_fast.errors import InputError

Piece = Image.Image | Pixels  # one image, or a batch [B,C,H,W]

_PIECES_PER_TASK = 64


@dataclass(frozen=True)
class Source:
    """`count` pictures in `pieces`."""

    count: int
    pieces: int
    open: Callable[[int], AbstractContextManager[Piece]]
    parallel: bool = False
    faces: bool = False

    def visit[R](self, pieces: Sequence[int], action: Callable[[Piece], R], problems: list[str]) -> Iterator[list[R]]:
        """The results in order, a few at a time and only a little ahead. A piece that fails adds to `problems`."""

        def attempt(piece: int) -> R | InputError:
            try:
                with self.open(piece) as opened:
                    return action(opened)
            except InputError as error:
                return error

        def groups() -> Iterator[list[R | InputError]]:
            if not self.parallel:
                yield from ([attempt(piece)] for piece in pieces)
                return
            with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
                tasks = deque[Future[list[R | InputError]]]()
                for first in range(0, len(pieces), _PIECES_PER_TASK):
                    tasks.append(pool.submit(list, map(attempt, pieces[first : first + _PIECES_PER_TASK])))
                    if len(tasks) > 2 * threads:
                        yield tasks.popleft().result()
                while tasks:
                    yield tasks.popleft().result()

        for group in groups():
            problems += [str(x) for x in group if isinstance(x, InputError)]
            if results := [x for x in group if not isinstance(x, InputError)]:
                yield results


def batch_of(piece: Piece) -> Pixels:
    return pixels_of(piece)[None] if isinstance(piece, Image.Image) else piece
