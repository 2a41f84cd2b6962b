"""The benchmark and profiling tools run. Nothing here judges a time."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from bench.operators import cases, plots, tables
from cvae_fast import profiling
from tests.emulation import ROOT


def python(*arguments):
    return subprocess.check_output([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, text=True)


@pytest.mark.emulation
def test_the_gpu_checks_rehearsal_and_its_results(tmp_path):
    assert "faults: none" in python("bench.gpu_check", "--rehearse", "--out", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["machine"]["torch"]
    records = results["steps"]["operators"]["results"]["records"]
    assert {"auto", "eager", "authors", "empty"} == set(records[0]["both"]["times"])
    assert all(figure.axes for figure in (plots.speed_ups(records), plots.roofline(records)))
    slower = json.loads(json.dumps(records))
    slower[1]["both"]["times"]["auto"][0] *= 2
    assert [line.split(":")[0] for line in tables.regressions(slower, records)] == [records[1]["point"]]


def test_a_failed_or_hanging_step_is_recorded():
    from bench.gpu_check import Step, run

    assert run(Step("fails", [sys.executable, "-c", "exit('why')"]), 30)["output"] == ["why"]
    outcome = run(Step("hangs", [sys.executable, "-c", "import time; time.sleep(60)"]), 0.2)
    assert (outcome["status"], outcome["ok"]) == ("timed out", False)


def test_shapes_read_back_as_they_print():
    for point in cases.GRID + cases.random_points(20, seed=0):
        assert cases.parse_shape(str(point.shape)) == point.shape


def test_ranges_cost_nothing_when_profiling_is_off():
    assert profiling.annotated("name", print) is print


@pytest.mark.parametrize("tool", ["torch", "nsys"])
@pytest.mark.parametrize(
    ("workload", "ranges"),
    [
        ("train", ["forward", "backward", "optimiser"]),
        ("causal_block", ["causal_block forward", "causal_block backward"]),
    ],
)
def test_ranges_appear_in_the_profile(tmp_path, tool, workload, ranges):
    if tool == "nsys" and not shutil.which("nsys"):
        pytest.skip("there is no nsys")
    summary = python("bench.profile", workload, "--tool", tool, "--repeats", 2, "--out", tmp_path / "profile")
    recorded = (tmp_path / "profile.json").read_text() if tool == "torch" else summary
    for name in ranges:
        assert re.search(f'[":]{name}', recorded)
