"""Lets several ranks write into a folder, so that a failure leaves its old contents whole."""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from stagegrad.pipelining._training.storage.grid import Grid

_DRAFT = ".saving-"


@contextlib.contextmanager
def drafting(folder: Path, grid: Grid) -> Iterator[Path]:
    """Yield a new folder within `folder`, the same on every rank. It is removed afterwards.

    The caller moves what it has written into place, on the leader, before the block ends.
    """
    with contextlib.ExitStack() as undo:
        name = f"{_DRAFT}{uuid.uuid4().hex[:12]}"
        with grid.together():
            if grid.is_leader:
                folder.mkdir(parents=True, exist_ok=True)
                undo.enter_context(_locked(folder))
                for abandoned in folder.glob(f"{_DRAFT}*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                (folder / name).mkdir()
                undo.callback(shutil.rmtree, folder / name, ignore_errors=True)
        draft = folder / grid.gather(name)[0]
        with grid.together():
            if not draft.is_dir():
                raise ValueError(
                    f"{folder} is not the folder that the first rank saves to. Every rank must "
                    "name the same one, on a file system that they share."
                )
        yield draft
    grid.gather(None)  # no rank reads the folder before it is tidy


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Make pipelines that know nothing of each other take turns."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def flush(path: Path) -> None:
    """Wait until a file is on the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
