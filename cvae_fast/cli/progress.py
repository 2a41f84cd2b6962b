"""A progress bar on stderr."""

import sys
from typing import Self

from rich import progress
from rich.console import Console


class Bar:
    """Off a terminal, every tenth is a plain line. A `quiet` one draws nothing."""

    def __init__(self, quiet: bool = False) -> None:
        console, self._tenths_shown = Console(stderr=True), set[tuple[int, int]]()
        columns = progress.TextColumn("{task.description}"), progress.BarColumn(20), progress.TimeRemainingColumn()
        self._bar = progress.Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),  # results that go to a file must stay there
            disable=quiet or not console.is_terminal,
        )
        self._task, self._plain = self._bar.add_task("", total=None), not (quiet or console.is_terminal)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:  # stopping a hidden one prints an empty line
            self._bar.stop()

    def announce(self, phase: str) -> None:
        self._bar.update(self._task, description=phase)

    def show(self, line: str, done: int, total: int) -> None:
        self._bar.update(self._task, description=line, completed=done, total=total)
        if self._plain and done and (tenth := (total, 10 * done // total)) not in self._tenths_shown:
            self._tenths_shown.add(tenth)
            left = self._bar.tasks[0].time_remaining
            print(line + (f"  {left:.0f} s left" if left else ""), file=sys.stderr)
