"""Prints the benchmarks' figures as Markdown tables: python -m bench.compare [section ...]."""

import argparse
import os
import platform
from collections.abc import Callable
from pathlib import Path

import torch

import stagegrad
from bench import (
    compiled,
    emulated,
    functions,
    fusion,
    holding,
    limits,
    memory,
    one_device,
    passes,
    pipeline,
    scale,
    schedules,
    slow_link,
    speed,
    tape,
    whole_step,
)
from bench.harness import DEVICES, open_device

SECTIONS: dict[str, tuple[str, Callable[[torch.device], str]]] = {
    "speed": ("Time, as a ratio to one torch.autograd.grad", speed.table),
    "peers": ("Other two-stage splits and the floor, on the same scale", speed.peers_table),
    "memory": ("Tensor memory between B and W, and at the peak", memory.table),
    "holding": ("Tensor memory of a pipeline step under checkpointing", holding.table),
    "fuse": ("The W pass with fuse=True, as a ratio to without", fusion.table),
    "scale": ("The cost of a graph ten times as large", scale.table),
    "pipeline": ("A training step on two ranks, as a ratio to torch's 1F1B", pipeline.table),
    "passes": ("The backward passes and the gaps inside a step", passes.table),
    "step": ("Pipeline's step on two ranks", whole_step.table),
    "limits": ("Pipeline under a limit on memory", limits.table),
    "link": ("The step over a link of 100 Mbit/s", slow_link.table),
    "tape": ("Replaying 31 blocks before a stage's own", tape.table),
    "device": ("Pipeline on one device", one_device.table),
    "emulated": ("Steps on more ranks, whose layers sleep", emulated.table),
    "schedules": ("Simulated steps, as a ratio to torch's 1F1B", schedules.table),
    "jobs": ("Modelled steps of language models, as a ratio to 1F1B", schedules.jobs_table),
    "compiled": ("Under Inductor, as a ratio to the unsplit compiled backward", compiled.table),
    "functions": ("With defer_matmuls, as a ratio to Tensor.backward", functions.table),
}


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    for line in listing.read_text().splitlines() if listing.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def hardware(device: torch.device) -> str:
    """Describe what the figures are measured on."""
    gpu = f"{torch.cuda.get_device_name(device)}, " if device.type == "cuda" else ""
    return (
        f"{gpu}{_processor()} ({os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the "
        f"start), one thread per process. {platform.system()}, Python "
        f"{platform.python_version()}, torch {torch.__version__}, "
        f"stagegrad {stagegrad.__version__}."
    )


def main() -> None:
    """Measure and print the sections asked for."""
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(SECTIONS))
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    try:
        device = open_device(arguments.device)
    except NotImplementedError as reason:
        parser.error(str(reason))

    print(hardware(device))
    for name in arguments.sections or SECTIONS:
        title, table = SECTIONS[name]
        print(f"\n## {title}\n", flush=True)
        print(table(device), flush=True)


if __name__ == "__main__":
    main()
