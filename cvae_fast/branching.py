"""Lets a GPU run a step's independent operators side by side.

A step is hundreds of kernels that each fill a small part of the card. Recorded on one stream they make a chain, whose
time is their sum. Recorded on several they make a graph, whose time is its longest path.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

LANES = 8  # cuBLAS keeps a workspace for each
_MOST_HELD = 1 << 30  # bytes of results, after which the lanes meet so that those can be freed


def can_branch(model: nn.Module) -> bool:
    """Only torch's operators can be seen, and other people's modules may launch kernels of their own. Running
    statistics change without their operator saying so."""
    return all(
        type(x).__module__.startswith(("torch.nn.", "cvae_fast.")) and not hasattr(x, "running_mean")
        for x in model.modules()
    )


@dataclass(eq=False)
class Task:
    lane: int
    done: tuple[int, ...]  # for each lane, how many of its tasks are over once this one is
    depth: int
    event: Any = None

    def precedes(self, done: Sequence[int]) -> bool:
        return done[self.lane] >= self.done[self.lane]


class Lanes:
    """Puts each task on a lane, so that it follows what wrote the memory that it uses, and what read what it writes."""

    def __init__(self, count: int) -> None:
        self._last = [Task(lane, (0,) * count, 0) for lane in range(count)]
        self._writer, self._readers = dict[int, Task](), dict[int, list[Task]]()

    def place(self, reads: Iterable[int], writes: Sequence[int]) -> tuple[Task, list[Task]]:
        """The task, and those on other lanes that it must wait for."""
        needed = [self._writer[x] for x in (*reads, *writes) if x in self._writer]
        needed += [task for x in writes for task in self._readers.pop(x, ())]
        implied = [max((x.done[lane] for x in needed), default=0) for lane in range(len(self._last))]
        free = [x for x in self._last if x.precedes(implied)]
        last = max(free, key=lambda x: x.depth) if free else min(self._last, key=lambda x: x.depth)
        done, waits = [*last.done], []
        for other in sorted(needed, key=lambda x: -x.depth):
            if not other.precedes(done):
                done = [*map(max, done, other.done)]
                waits.append(other)
        done[last.lane] += 1
        self._last[last.lane] = task = Task(last.lane, (*done,), 1 + max(x.depth for x in (last, *needed)))
        for x in reads:
            self._readers.setdefault(x, []).append(task)
        self.wrote(task, writes)
        return task, waits

    def wrote(self, task: Task, memory: Iterable[int]) -> None:
        self._writer |= dict.fromkeys(memory, task)


class Branching(TorchDispatchMode):
    """While it is entered, operators go to the `streams`, which start from the current one and end in it."""

    def __init__(self, streams: Sequence[torch.cuda.Stream]) -> None:
        super().__init__()
        self._streams, self._main = streams, torch.cuda.current_stream()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes longer than a thousand steps

    def __enter__(self) -> "Branching":
        self._fork()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._join()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.is_view:
            return operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.convolution_backward.default:  # only the inputs' gradient holds others up
            alone = ([own == other for other in range(3)] if wanted else None for own, wanted in enumerate(args[-1]))
            return tuple(mask and self._run(operator, (*args[:-1], mask), {})[k] for k, mask in enumerate(alone))
        return self._run(operator, args, kwargs or {})

    def _run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._made > _MOST_HELD:
            self._join()
            self._fork()
        declared = operator._schema.arguments
        given = dict(zip((x.name for x in declared), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]
        task, waits = self._lanes.place(used := self._hold(given.values()), self._hold(written))
        stream = self._streams[task.lane]
        for other in waits:
            stream.wait_event(other.event)
        with torch.cuda.stream(stream):
            result = operator(*args, **kwargs)
        task.event = stream.record_event()
        made = [x for x in self._hold([result]) if x not in used]
        self._lanes.wrote(task, made)
        self._made += sum(self._held[x].nbytes() for x in made)
        return result

    def _hold(self, values: Iterable[Any]) -> list[int]:
        """The addresses of their memory. It is kept, since the allocator knows of only one stream that uses each."""
        storages = {x.data_ptr(): x for x in _storages_in(values) if x.nbytes()}
        self._held |= storages
        return [*storages]

    def _fork(self) -> None:
        self._lanes, self._held, self._made = Lanes(len(self._streams)), dict[int, torch.UntypedStorage](), 0
        for stream in self._streams:
            stream.wait_stream(self._main)

    def _join(self) -> None:
        for stream in self._streams:
            self._main.wait_stream(stream)
        self._held.clear()


def _storages_in(values: Iterable[Any]) -> Iterator[torch.UntypedStorage]:
    for x in values:
        if isinstance(x, Tensor):
            yield x.untyped_storage()
        elif isinstance(x, (list, tuple)):
            yield from _storages_in(x)
