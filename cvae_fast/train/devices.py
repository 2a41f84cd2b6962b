"""Where training runs: the device, and the other processes that torchrun has started."""

import importlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist

from cvae_fast.errors import InputError
from cvae_fast.ops.backends import card_obstacle


def best_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    if why := card_obstacle():
        warnings.warn(f"using the CPU, since {why}", stacklevel=2)
    return "cpu" if why else "cuda"


def choose_device(name: str | torch.device) -> torch.device:
    """ "auto" is this process's GPU if there is one, and otherwise the CPU."""
    try:
        device = torch.device(best_device() if name == "auto" else name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise InputError(f"there is no device cuda:{index}: torch sees {torch.cuda.device_count()} GPUs")
    if why := card_obstacle(index):
        raise InputError(f"cuda:{index} cannot be used: {why}")
    return torch.device("cuda", index)


def is_first_process() -> bool:
    return (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0


def from_first_process[T](value: T) -> T:
    values = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(values)
    return values[0]


def share_weights(model: torch.nn.Module) -> None:
    """Unlike machines round differently, so all start from the first process's."""
    for tensor in model.state_dict().values() if dist.is_initialized() else ():
        dist.broadcast(dense := tensor.contiguous(), 0)
        tensor.copy_(dense)


@contextmanager
def process_group(device: torch.device) -> Iterator[bool]:
    """Joins the other processes, unless the caller has, and says whether this is the one that writes."""
    joins = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if joins:
            # DDP imports this module, whose default arguments would then keep the group and its threads alive.
            # A thread that is still freeing tensors when Python exits aborts the process.
            importlib.import_module("torch.distributed.nn.functional")
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # as torch asks, for capturing a step
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield not dist.is_initialized() or is_first_process()
        finally:
            if joins:
                dist.destroy_process_group()
