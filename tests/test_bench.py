"""The benchmark and profiling tools run. Nothing here judges a time."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from bench import accuracy
from bench.gpu_check.steps import Step, run
from bench.machine import Ceilings
from bench.operators import cases, plots, rivals, side_by_side, suite, sweeps, tables
from cvae_fast import profiling
from tests.emulation import ROOT


def python(*arguments):
    return subprocess.check_output([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, text=True)


@pytest.mark.emulation
def test_the_gpu_checks_rehearsal_and_its_results(tmp_path):
    assert "faults: none" in python("bench.gpu_check", "--rehearse", "--out", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["machine"]["results"]["torch"]
    assert "#### pendulum: passed" in (tmp_path / "output.log").read_text()
    records = results["operators"]["results"]["records"]
    assert {"auto", "eager", "authors", "empty"} == set(records[0]["both"]["times"])
    assert all(figure.axes for figure in (plots.speed_ups(records), plots.roofline(records)))
    slower = json.loads(json.dumps(records))
    slower[0]["both"]["times"]["auto"][0] *= 2
    assert [line.split(":")[0] for line in tables.regressions(slower, records)] == [records[0]["point"]]


def test_a_failure_is_shown_whole_even_if_its_step_then_hangs(tmp_path):
    tests = "import time\ndef test_a(): assert 1 + 1 == 3\ndef test_b(): assert 'later' == ''\n"
    (tmp_path / "test_it.py").write_text(tests + "def test_c(): time.sleep(99)")
    command = [sys.executable, "-m", "pytest", "--tb=short", "-c", os.devnull, "--rootdir", tmp_path, tmp_path]
    outcome = run(Step("hangs", [*map(str, command)], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}), 5)
    assert (outcome.status, outcome.ok) == ("timed out", False)
    assert "assert (1 + 1) == 3" in outcome.first_failure()
    assert "later" not in outcome.first_failure()
    failed = run(Step("fails", [sys.executable, "-c", "exit('why')"]), 30)
    assert (failed.ok, failed.record()["last line"]) == (False, "why")
    assert run(Step("absent", ["no-such-tool"], optional=True), 1).ok


def test_one_failure_does_not_end_the_benchmark(monkeypatch):
    monkeypatch.setattr(rivals, "PerConcept", lambda *_: 1 / 0)
    point, faults = cases.Point("masked_mix", cases.Shape(2, 2, 1, 2)), {}
    monkeypatch.setattr(suite, "ceilings", lambda *_: Ceilings(1e9, 1e9))
    assert "auto" in suite.measure(point, "cpu", 1, False, 2, faults)["both"]["times"]
    assert faults == {f"{point}, authors": "ZeroDivisionError: division by zero"}


@pytest.mark.parametrize("shape", [cases.Shape(5, 16, 2, 3), cases.Shape(4, 9, 1, 3, G=2)], ids=str)
def test_the_rival_sweeps_are_right(shape):
    inputs = cases.arguments(cases.STRUCTURAL, shape)
    expected = accuracy.outputs_and_gradients(cases.function(cases.STRUCTURAL), inputs)
    for sweep in sweeps.sweeps(cases.parents_for(shape.n), cases.fixed_for(inputs[0])).values():
        accuracy.assert_close(accuracy.outputs_and_gradients(sweep, inputs), expected, inputs[0].dtype)


def test_shapes_read_back_as_they_print():
    for point in cases.GRID + cases.random_points(20, seed=0):
        assert cases.parse_shape(str(point.shape)) == point.shape


def test_an_instruction_set_is_a_limit_for_the_rivals_too(tmp_path):
    point = (
        "--shape",
        "1,2,1,1",
        "--operator",
        "acyclicity",
        "--device",
        "cpu",
        "--no-compile",
        "--rounds",
        2,
        "--no-plot",
    )
    facts = python("bench", "--isa", "baseline", *point, "--out", tmp_path / "results.json")
    assert "instruction set: baseline, torch instruction set: DEFAULT" in facts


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
    summary = python(
        "bench.profile", workload, "--tool", tool, "--repeats", 2, "--device", "cpu", "--out", tmp_path / "profile"
    )
    recorded = (tmp_path / "profile.json").read_text() if tool == "torch" else summary
    for name in ranges:
        assert re.search(f'[":]{name}', recorded)


def test_points_that_are_prepared_side_by_side_are_all_timed_and_one_may_fail():
    points, faults = cases.points("acyclicity", "0,2,1,1", "0,0,1,1", "0,3,1,1"), {}
    records = [*side_by_side.measure(points, 2, "cpu", 1, False, 2, faults)]
    assert sorted(record["point"] for record in records) == ["acyclicity n=2", "acyclicity n=3"]
    assert all(tables.speed_up(record) > 0 < record["both"]["floor"] for record in records)
    assert [*faults] == ["acyclicity n=0"]
