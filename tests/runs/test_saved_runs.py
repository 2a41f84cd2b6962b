"""Runs in each released format still open, and give what they gave.

A line of `saved_runs/format-N.jsonl` is one run: its config, its tensors, and its results. To keep the files small,
a float tensor is only a shape, and its numbers are drawn from its name. Never edit a released file.
"""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import cvae_fast as cf
from cvae_fast.runs import format1
from cvae_fast.runs.folder import FORMAT
from tests.samples import command, draw_bars, write_bars

FOLDER = Path(__file__).with_name("saved_runs")
RUNS = [json.loads(line) for file in sorted(FOLDER.iterdir()) for line in file.read_text().splitlines()]


def drawn(name, shape):
    numbers = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    fan_in = shape[1] if ".weights." in name else math.prod(shape[1:])
    return torch.tensor(numbers * (2 / max(1, fan_in)) ** 0.5, dtype=torch.float32)


def written(run, folder):
    tensors = {name: drawn(name, shape) for name, shape in run["shapes"].items()}
    tensors |= {name: torch.tensor(values) for name, values in run["values"].items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(run["config"]))
    return folder


def results(model):
    images = draw_bars([[5, 5, 11]])
    changed = model.counterfactual(images, {"cause": 12})
    pictures = torch.cat([model.reconstruct(images), changed.images])[..., 3::8, 5::6]
    return torch.cat([model.encode(images).flatten(), changed.values.flatten(), pictures.flatten()]).tolist()


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run['config']['format']}-{run['config']['method']}")
def test_a_released_run_gives_the_same_results_even_when_saved_again(run, tmp_path):
    (model := cf.load(written(run, tmp_path))).save(tmp_path / "again")
    for each in (model, cf.load(tmp_path / "again")):
        assert results(each) == pytest.approx(run["results"], abs=2e-3, rel=1e-3)


@pytest.mark.filterwarnings("ignore:a run of format 1 does not record")
@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_released_run_gets_a_report(number, tmp_path):
    written(next(run for run in RUNS if run["config"]["format"] == number), tmp_path)
    assert command("report", tmp_path, write_bars(tmp_path / "new", 40)) is None
    assert "Setting cause is not obeyed" in (tmp_path / "report.html").read_text()


def test_the_current_format_has_such_runs():
    assert FORMAT in {run["config"]["format"] for run in RUNS}


def test_a_run_of_format_1_is_scored_on_the_fifth_that_it_held_out(tmp_path):
    data = cf.load_data(write_bars(tmp_path, 100))
    digest = "d36cd4b51ce6e009103912a69836dbb64e61db9d4ae77cda89f5a8da4eed5ef5"  # what 0.1.0 saved for these files
    assert len(set(format1.pictures_seen(data, digest))) == 80
    assert format1.pictures_seen(cf.load_data(write_bars(tmp_path, 101)), digest) is None
