"""Steps between two network namespaces, over a link of 100 Mbit/s in each direction.

The namespaces are made here and joined by a veth pair, which `tc` slows down. That needs Linux,
iproute2 and root. The model and torch's cuts are those of `whole_step`.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from bench import whole_step
from bench.harness import markdown

SHAPER = "tbf rate 100mbit burst 16kb latency 400ms"
ROUNDS = 10


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)


@contextlib.contextmanager
def _namespaces() -> Iterator[list[str]]:
    names = [f"stagegrad-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            _run(f"ip netns add {name}")
            undo.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {names[0]} link add hop type veth peer name hop netns {names[1]}")
        for rank, name in enumerate(names):
            _run(f"ip -n {name} address add 10.0.0.{rank + 1}/30 dev hop")
            _run(f"ip -n {name} link set dev hop up")
            _run(f"ip -n {name} link set dev lo up")
            _run(f"tc -n {name} qdisc add dev hop root {SHAPER}")
        yield names


def table(device: torch.device) -> str:
    """Return a row for each schedule. They run on the CPU."""
    if not (shutil.which("ip") and shutil.which("tc") and os.geteuid() == 0):
        return "Skipped: it needs iproute2, and root."
    with _namespaces() as names, tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", name, sys.executable, "-m", __name__, str(rank), folder],
                cwd=Path(__file__).parent.parent,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "hop"},
            )
            for rank, name in enumerate(names)
        ]
        if any([rank.wait() for rank in ranks]):  # noqa: C419 - both must end
            raise RuntimeError("A rank has failed")
        return (Path(folder) / "table").read_text()


def _rank(rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    store = (folder / "rendezvous").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    rows = whole_step.time_rows(torch.device("cpu"), ROUNDS)
    if rank == 0:
        (folder / "table").write_text(markdown(whole_step.TIMES, rows))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank(int(sys.argv[1]), Path(sys.argv[2]))
