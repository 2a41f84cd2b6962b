"""CausalVAE on fused kernels. Names are imported on first use, so that the command line starts at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cvae_fast import graph, layers, metrics, ops, original
    from cvae_fast.causal.discovery import discover
    from cvae_fast.causal.scm import SCM
    from cvae_fast.data.loading import load_data
    from cvae_fast.errors import InputError
    from cvae_fast.models.causal_vae import CausalVAE
    from cvae_fast.runs.folder import load
    from cvae_fast.scoring.evaluate import evaluate
    from cvae_fast.train import fit

__all__ = [
    "SCM",
    "CausalVAE",
    "InputError",
    "discover",
    "evaluate",
    "fit",
    "graph",
    "layers",
    "load",
    "load_data",
    "metrics",
    "ops",
    "original",
]

_HOMES = {
    "SCM": "causal.scm",
    "CausalVAE": "models.causal_vae",
    "InputError": "errors",
    "discover": "causal.discovery",
    "evaluate": "scoring.evaluate",
    "fit": "train",
    "load": "runs.folder",
    "load_data": "data.loading",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return (
        getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name in _HOMES
        else import_module(f"{__name__}.{name}")
    )


def __dir__() -> list[str]:
    return __all__
