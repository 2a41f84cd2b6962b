"""The files in a folder or a zip."""

import io
import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from cvae_fast.errors import InputError
from cvae_fast.files import TABLE_DIGESTS, written_by_us

MOST_FILE_BYTES = 1 << 30  # for one file in a zip, unpacked


class Archive:
    """`stamps` maps each file's relative name to what changes when the file does. Hidden files are left out,
    and so are our own runs."""

    def __init__(self, path: Path, deep: bool = True) -> None:
        self.path, self._zip = path, None
        if path.is_dir():
            stamps = dict(_walk(path, "", set(), deep))
        elif not path.exists():
            raise InputError(f"{path} does not exist")
        else:
            try:
                self._zip = zipfile.ZipFile(path)
            except zipfile.BadZipFile:
                raise InputError(f"{path} is neither a folder nor a readable zip") from None
            members = [member for member in self._zip.infolist() if not member.is_dir()]
            for member in members:
                if member.file_size > MOST_FILE_BYTES:
                    raise InputError(f"{path}: {member.filename} unpacks to more than {MOST_FILE_BYTES >> 30} GB")
            stamps = {member.filename: (member.file_size, member.CRC) for member in members}
        folders = defaultdict[str, set[str]](set)
        for folder, _, name in (name.rpartition("/") for name in stamps):
            folders[folder].add(name)
        ours = {f"{folder}/{x}".lstrip("/") for folder, names in folders.items() for x in written_by_us(folder, names)}
        self.stamps = {
            name: stamps[name] for name in sorted(stamps.keys() - ours) if not any(map(_is_hidden, name.split("/")))
        }

    def named(self, *suffixes: str) -> list[str]:
        return [name for name in self.stamps if name.lower().endswith(suffixes)]

    def open(self, name: str) -> IO[bytes]:
        try:
            return io.BytesIO(self._zip.read(name)) if self._zip else (self.path / name).open("rb")
        except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise InputError(f"{name} cannot be read: {error}") from None


def _is_hidden(part: str) -> bool:
    return part == "__MACOSX" or (part.startswith(".") and part != ".")


def _walk(folder: Path, prefix: str, seen: set[Path], deep: bool = True) -> Iterator[tuple[str, tuple[int, int]]]:
    """Follows links to folders, but not round in a circle."""
    seen = seen | {folder.resolve()}
    for entry in os.scandir(folder):
        if _is_hidden(entry.name) and entry.name != TABLE_DIGESTS:
            continue
        if not entry.is_dir():
            status = entry.stat(follow_symlinks=entry.is_file())
            yield prefix + entry.name, (status.st_size, status.st_mtime_ns + status.st_ctime_ns)
        elif deep and Path(entry).resolve() not in seen:
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", seen)
