"""losses.csv: each term at each step."""

from pathlib import Path

from cvae_fast.files import write_text


class Journal:
    """Goes on after the first `count` steps. Without a `path` it only counts."""

    def __init__(self, path: Path | None, count: int) -> None:
        self._path, self.count, self._names = path, count, ["step"]
        if path:
            lines = path.read_text().splitlines()[: count + 1] if count else []
            self._names = lines[0].split(",") if lines else self._names
            write_text("".join(f"{line}\n" for line in lines), path)

    def record(self, names: list[str], rows: list[list[float]]) -> None:
        """A term that joins later is empty before, and one that has ended is empty after."""
        first, self.count = self.count + 1, self.count + len(rows)
        if not self._path:
            return
        if new := [name for name in names if name not in self._names]:
            self._names += new
            earlier = (line + "," * len(new) for line in self._path.read_text().splitlines()[1:])
            write_text("\n".join([",".join(self._names), *earlier, ""]), self._path)
        with self._path.open("a") as file:
            for number, row in enumerate(rows, first):
                cells = {name: f"{value:.6g}" for name, value in zip(names, row, strict=True)}
                print(number, *(cells.get(name, "") for name in self._names[1:]), sep=",", file=file)
