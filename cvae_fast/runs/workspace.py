"""Where a run is built, and how it reaches its folder. Only files with a run's own names are ever replaced."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cvae_fast.errors import InputError
from cvae_fast.files import CHECKPOINT, CONFIG, LOSSES, RUN_FILES, UNFINISHED, WEIGHTS, is_empty


def workspace_of(out: Path) -> Path:
    """Beside `out`, unless that exists: it may then be a mount point, or lie in a folder that is not ours."""
    beside = Path(f"{out.resolve()}{UNFINISHED}")
    return out.resolve() / UNFINISHED if out.is_dir() and not (beside / CHECKPOINT).exists() else beside


def check_destination(out: Path, overwrite: bool) -> None:
    nearest = next(path for path in (out.resolve(), *out.resolve().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} exists and is not a run folder; choose another place")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest} cannot be written to; choose another place")
    if not out.exists() or is_empty(out):
        return
    if not _holds_a_run(out):
        raise InputError(f"{out} exists and is not a run folder; choose another place")
    if not overwrite:
        raise InputError(f"{out} already holds a run; choose another place, or ask to overwrite it (--overwrite)")


@contextmanager
def building(out: Path, overwrite: bool, resume: bool) -> Iterator[Path]:
    """A locked workspace. Its files go to `out` once it holds a model, even if the block then fails.
    After an interruption or an earlier failure it stays only if it holds a checkpoint."""
    check_destination(out, overwrite)
    workspace = workspace_of(out)
    if workspace.exists() and any(workspace.iterdir()) and not _holds_our_losses(workspace):
        raise InputError(f"{workspace} is in the way, and is not an unfinished run")
    workspace.mkdir(parents=True, exist_ok=True)
    with _locked(workspace, out):
        if (workspace / CHECKPOINT).exists() and not (resume or overwrite):
            raise InputError(
                f"{workspace} holds an unfinished run; go on with --resume, or start again with --overwrite"
            )
        _clear(workspace, keep=(LOSSES, CHECKPOINT) if resume else ())
        (workspace / LOSSES).touch()
        try:
            yield workspace
        except BaseException as error:
            if isinstance(error, Exception) and (workspace / CONFIG).exists():
                _publish(workspace, out, overwrite)
            elif not (workspace / CHECKPOINT).exists():
                _remove(workspace)
            raise
        _publish(workspace, out, overwrite)


def _holds_a_run(folder: Path) -> bool:
    """Other programs also write a config.json beside a model.safetensors."""
    with suppress(OSError, ValueError, TypeError):
        return (folder / WEIGHTS).is_file() and {"format", "concepts"} <= {*json.loads((folder / CONFIG).read_bytes())}
    return False


def _holds_our_losses(folder: Path) -> bool:
    with suppress(OSError), (folder / LOSSES).open("rb") as file:
        return b"step,reconstruction".startswith(file.read(19))
    return False


@contextmanager
def _locked(workspace: Path, out: Path) -> Iterator[None]:
    lock = os.open(workspace, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another process is training into {out}") from None
        yield
    finally:
        os.close(lock)


def _clear(workspace: Path, keep: tuple[str, ...] = ()) -> None:
    for name in (*RUN_FILES, CHECKPOINT):
        for temporary in workspace.glob(f".[0-9]*-{name}"):
            temporary.unlink()
        if name not in keep:
            (workspace / name).unlink(missing_ok=True)


def _remove(workspace: Path) -> None:
    _clear(workspace)
    with suppress(OSError):  # someone has put a file of their own there
        workspace.rmdir()


def _publish(workspace: Path, out: Path, overwrite: bool) -> None:
    try:
        check_destination(out, overwrite)
    except InputError as error:
        raise InputError(f"{error}. The new run is in {workspace}") from None
    if not out.exists():
        workspace.rename(out.resolve())
        (out / CHECKPOINT).unlink(missing_ok=True)
        return
    for name in RUN_FILES:
        if (workspace / name).exists():
            (workspace / name).replace(out / name)
        else:  # it would describe the earlier run
            (out / name).unlink(missing_ok=True)
    _remove(workspace)
