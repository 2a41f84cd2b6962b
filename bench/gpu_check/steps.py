"""Runs one command under a time limit, and picks from its output what someone needs to mend it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
_WILL_NOT_START = re.compile(r"not supported|Failed to initialize|terminated before|ERR_NVGPUCTRPERM")
# How a failure starts: in the sanitizer, under pytest, in the benchmark, in a compiler and in plain Python.
_FAILURES = (r"=+ (?:Invalid|Error)", r"_{3,} .+ _{3,}$", "FAULT in ", r"\S+: error:", "Traceback ")
_LONGEST_FAILURE = 2500


class Step(NamedTuple):
    name: str
    command: list[str]
    environment: dict[str, str] | None = None
    results: Path | None = None  # a JSON file that it writes
    optional: bool = False  # some hosts do not let it start


class Outcome(NamedTuple):
    status: str
    ok: bool
    seconds: float
    output: str

    def record(self) -> dict[str, Any]:
        lines = self.output.strip().splitlines()
        return {"status": self.status, "ok": self.ok, "seconds": self.seconds, "last line": "".join(lines[-1:])[:300]}

    def first_failure(self) -> str:
        """Whole, or its start and its end if it is very long. Without one, the end of the output."""
        found = ([x.start() for x in re.finditer(f"^{start}", self.output, re.MULTILINE)] for start in _FAILURES)
        starts = [*next(filter(None, found), [-_LONGEST_FAILURE]), len(self.output)]
        text = self.output[starts[0] : starts[1]]
        part = _LONGEST_FAILURE // 3
        return text if len(text) <= _LONGEST_FAILURE else f"{text[:part]}\n[…]\n{text[-2 * part :]}"


def run(step: Step, seconds: float) -> Outcome:
    tools = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": tools, "PYTHONUNBUFFERED": "1", "_TYPER_STANDARD_TRACEBACK": "1"}
    started = time.monotonic()
    if not shutil.which(step.command[0], path=tools):
        status, output = "did not start", f"{step.command[0]} was not found"
    else:
        with subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=environment | (step.environment or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
            preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        ) as process:
            try:
                output = process.communicate(timeout=seconds)[0]
                status = "failed" if process.returncode else "passed"
            except subprocess.TimeoutExpired:
                status, output = "timed out", _stopped(process)
    if step.optional and status == "failed" and _WILL_NOT_START.search(output):
        status = "did not start"
    excused = step.optional and status == "did not start"
    output = output.replace(sys.prefix, "<python>").replace(str(ROOT), ".")
    return Outcome(status, status == "passed" or excused, round(time.monotonic() - started, 1), output)


def _stopped(process: "subprocess.Popen[str]") -> str:
    """An interrupt first, at which pytest prints its failures so far and Python says where it was."""
    os.killpg(process.pid, signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        return process.communicate(timeout=5)[0]
    os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()[0]
