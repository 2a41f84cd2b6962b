"""`python -m bench.inference RUN`: a Pendulum run's methods, on one image and on 10,000."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import typer

import cvae_fast as cf
from bench.timing import in_turn


def main(run: Path) -> None:
    model, images = cf.load(run), cf.load_data("pendulum").train.images
    many = images[torch.arange(10_000) % len(images)]
    methods: dict[str, Callable[[torch.Tensor], object]] = {
        "encode": model.encode,
        "reconstruct": model.reconstruct,
        "counterfactual": partial(model.counterfactual, do={"angle": 20}),
    }
    for name, one in in_turn({name: partial(method, images[:1]) for name, method in methods.items()}, "cpu").items():
        start = time.perf_counter()
        methods[name](many)
        print(f"{name}: {1e3 * one.median:.2f} ms for one, {time.perf_counter() - start:.2f} s for 10,000")


if __name__ == "__main__":
    typer.run(main)
