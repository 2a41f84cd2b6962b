"""Everything that training needs to go on with the same bits."""

import json
from pathlib import Path
from typing import NamedTuple

import safetensors
from torch import Tensor, nn

from cvae_fast.errors import InputError
from cvae_fast.files import save_tensors
from cvae_fast.train.optimisers import Optimisers
from cvae_fast.train.stopping import Stopping


class Position(NamedTuple):
    recipe: int = 0
    step: int = 0  # within it
    logged: int = 0  # steps of all recipes
    seconds: float = 0


def write_checkpoint(
    path: Path, fingerprint: str, position: Position, model: nn.Module, optimisers: Optimisers, stopping: Stopping
) -> None:
    parts = {"model": model.state_dict(), "best": stopping.state}
    parts |= {f"optimiser.{i}": state for i, state in enumerate(optimisers.states())}
    tensors = {f"{part}.{name}": x for part, own in parts.items() for name, x in own.items()}
    save_tensors(
        tensors, path, {"fingerprint": fingerprint} | {k: json.dumps(x) for k, x in position._asdict().items()}
    )


def read_checkpoint(path: Path | None, fingerprint: str) -> tuple[Position, dict[str, Tensor]]:
    if not path or not path.exists():
        return Position(), {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            if file.metadata()["fingerprint"] != fingerprint:
                raise InputError(f"{path} was made with other data or settings; repeat the first command")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return Position(*(json.loads(file.metadata()[name]) for name in Position._fields)), tensors
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}); start again with --overwrite") from None


def restore(
    tensors: dict[str, Tensor], model: nn.Module, optimisers: Optimisers | None = None, stopping: Stopping | None = None
) -> None:
    model.load_state_dict(_under("model.", tensors))
    for i, state in enumerate(optimisers.states() if optimisers else ()):
        for name, x in _under(f"optimiser.{i}.", tensors).items():
            # The file is dense, and a fused optimiser assumes that its state is laid out as the parameter is.
            state[name] = state[name].copy_(x) if name in state else x
    if stopping:
        stopping.state = _under("best.", tensors)


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
