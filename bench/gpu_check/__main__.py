"""`make gpu-check`. After each group of steps, the folder has results.json so far and all the output in output.log."""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from bench.gpu_check.stages import stages
from bench.gpu_check.steps import ROOT, Outcome, Step, run

_FAILURES_SHOWN = 3
_FEWEST_SECONDS = 10  # worth starting a step for


class Results:
    """It adds to those in `folder`, so that stages can be run again one at a time."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file, self._log, self.faults = folder / "results.json", folder / "output.log", dict[str, Outcome]()
        self._records: dict[str, Any] = json.loads(self._file.read_text()) if self._file.exists() else {}

    def add(self, step: Step, outcome: Outcome) -> None:
        self._records[step.name] = record = outcome.record()
        if step.results and step.results.exists():
            record["results"] = json.loads(step.results.read_text())
        if step.name == "ncu" and outcome.status == "passed":
            self._file.with_name("ncu.txt").write_text(outcome.output, encoding="utf-8")
        lines = (f"{json.dumps(name)}: {json.dumps(own)}" for name, own in self._records.items())
        self._file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        with self._log.open("a", encoding="utf-8") as log:
            print(f"#### {step.name}: {outcome.status}\n{outcome.output}", file=log)
        if not outcome.ok:
            self.faults[step.name] = outcome
        print(f"{step.name}: {outcome.status}, {outcome.seconds} s: {record['last line'][:110]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with the modules as they are built")
    parser.add_argument("--out", type=Path, default=ROOT / "bench" / "results" / "gpu", help="a folder")
    parser.add_argument("--stage", action="append", choices=stages("cuda", Path()), help="only this one, after setup")
    parser.add_argument("--seconds", type=float, default=570, help="for all the stages")
    options = parser.parse_args()
    results, deadline, left_out = Results(options.out.resolve()), time.monotonic() + options.seconds, []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1 if options.rehearse else 64) as pool:
        for name, groups in stages("cpu" if options.rehearse else "cuda", Path(scratch)).items():
            for seconds, steps in groups if name in ("setup", *(options.stage or [name])) else ():
                # A stage that is chosen may take longer, and a rehearsal may share two slow cores.
                limit = min(seconds * (4 if options.stage or options.rehearse else 1), deadline - time.monotonic())
                if limit < _FEWEST_SECONDS or "build" in results.faults:
                    left_out.append(name)
                    break
                for step, outcome in zip(steps, pool.map(partial(run, seconds=limit), steps), strict=True):
                    results.add(step, outcome)
    for name, outcome in [*results.faults.items()][:_FAILURES_SHOWN]:
        print(f"\n#### {name}: {outcome.status}\n{outcome.first_failure()}")
    print(f"\nwrote {options.out}", f"unfinished stages: {', '.join(left_out) or 'none'}", sep="\n")
    print(f"faults: {'; '.join(results.faults) or 'none'}")
    sys.exit(bool(results.faults))


if __name__ == "__main__":
    main()
