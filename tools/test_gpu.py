"""Builds stagegrad, runs its CUDA tests and benchmarks, and prints one report.

    python tools/test_gpu.py [--minutes 9] [--device cpu] [step ...]

It installs nothing and needs no network: the Python that runs it must have torch, setuptools,
Cython, numpy, pytest and hypothesis. The build goes to build/gpu, and leaves the checkout's own
as it is. Steps that do not fit in the time are named, and can be asked for in another run.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COPY = ROOT / "build" / "gpu"
FOLDERS = ["stagegrad", "_build", "tests", "bench", "examples"]
FILES = ["setup.py", "pyproject.toml", "README.md", "LICENSE"]
NEEDS = ["torch", "setuptools", "Cython", "numpy", "pytest", "hypothesis"]
# Sections of bench.compare, the most telling first.
BENCHMARKS = ["device", "speed", "fuse", "memory", "compiled", "functions"]
BENCHMARKS += ["step", "pipeline", "holding", "peers"]
STEPS = ["tests", *BENCHMARKS]
TESTS_SHARE = 0.6  # of the time that is left, so that a test that hangs leaves some


@dataclass
class Outcome:
    """How one step ended."""

    name: str
    verdict: str
    seconds: float = 0.0


def copy_project() -> None:
    """Copy the sources. The compiled bridge stays: it is named after its sources and its torch."""
    built = shutil.ignore_patterns("*.so", "__pycache__", "_built_for.py")
    for folder in FOLDERS:
        shutil.rmtree(COPY / folder, ignore_errors=True)
        shutil.copytree(ROOT / folder, COPY / folder, ignore=built)
    for name in FILES:
        shutil.copy2(ROOT / name, COPY / name)
    # Images often have a setuptools older than 77, which refuses this way to state a licence.
    settings = COPY / "pyproject.toml"
    settings.write_text(re.sub(r"(?m)^license.*\n", "", settings.read_text()))


def run(name: str, arguments: list[str], seconds: float, *, quiet: bool = False) -> Outcome:
    """Run Python in the copy for at most `seconds`, and print its section of the report."""
    if seconds < 5:
        return Outcome(name, "not run: out of time")
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=COPY,
            env={**os.environ, "PYTHONPATH": str(COPY)},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "stopped: out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its ranks and compilers
                process.wait()
        if not quiet or verdict != "passed":
            log.seek(0)
            print(f"\n# {name}\n\n{log.read().rstrip()}", flush=True)
    return Outcome(name, verdict, time.monotonic() - start)


def test_arguments(device: str) -> list[str]:
    """Return how to run the tests of the real device, or without one, of the simulated one."""
    workers = ["-n", str(max(1, min(4, (os.cpu_count() or 1) // 2)))] if find_spec("xdist") else []
    chosen = "not simulated" if device == "cuda" else "simulated"
    return ["-m", "pytest", "tests/accelerator", "-m", chosen, "-qrfEs", "--tb=short", *workers]


def run_steps(steps: list[str], device: str, deadline: float) -> list[Outcome]:
    """Build, and then run each step while there is time."""

    def left() -> float:
        return deadline - time.monotonic()

    has_gpu = "import torch; assert torch.cuda.is_available(), 'torch sees no CUDA device'"
    # The metadata holds the entry point by which torch.compile finds the backend.
    build = ["setup.py", "--quiet", "egg_info", "build_ext", "--inplace"]
    preparations = {"GPU": ["-c", has_gpu]} if device == "cuda" else {}
    outcomes = []
    for name, arguments in {**preparations, "build": build}.items():
        outcomes.append(run(name, arguments, left(), quiet=True))
        if outcomes[-1].verdict != "passed":
            return outcomes
    outcomes.append(run("installation", ["-m", "stagegrad"], left()))
    for step in steps:
        if step == "tests":
            share = TESTS_SHARE if len(steps) > 1 else 1
            outcomes.append(run(step, test_arguments(device), share * left()))
        else:
            outcomes.append(run(step, ["-m", "bench.compare", step, "--device", device], left()))
    return outcomes


def main() -> int:
    """Print the report. Only a benchmark may run out of time without that being a failure."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("steps", nargs="*", metavar="step", help=", ".join(STEPS))
    parser.add_argument("--minutes", type=float, default=9, help="the most that it may take")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    options = parser.parse_args()
    if unknown := [name for name in options.steps if name not in STEPS]:
        parser.error(f"no step is called {unknown[0]!r}; choose from {', '.join(STEPS)}")
    if missing := [name for name in NEEDS if not find_spec(name)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}")
    deadline = time.monotonic() + 60 * options.minutes

    copy_project()
    outcomes = run_steps(options.steps or STEPS, options.device, deadline)
    print("\n# Summary\n\n| Step | Result | Seconds |\n| --- | --- | --- |")
    for outcome in outcomes:
        print(f"| {outcome.name} | {outcome.verdict} | {outcome.seconds:.0f} |")
    return any(
        outcome.verdict == "FAILED" if outcome.name in BENCHMARKS else outcome.verdict != "passed"
        for outcome in outcomes
    )


if __name__ == "__main__":
    sys.exit(main())
