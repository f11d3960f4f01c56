"""Reads and checks cuts and orders that a user gives."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice, product

from stagegrad._plan.text import printable
from stagegrad.schedules.problem import MOST_FORWARDS, MOST_LAYERS, Problem
from stagegrad.schedules.program import Kind, Order, Pass

_HALVES = (Kind.INPUT, Kind.WEIGHT)
_PASS = re.compile(r"([0-9]{1,9})([FIWB])([0-9]{1,9})")
_OVERLAP = re.compile(r"\((.*)\)OVERLAP_F_B")
_NOT_A_PASS = re.compile(r"([0-9]+[A-Z_]*(SHARD|REDUCE|SEND|RECV)[A-Z_]*[0-9]*)?")


def _listed(value: object, name: str, what: str, most: int) -> list[object]:
    if isinstance(value, dict):  # torch keeps its orders by rank
        value = [value.get(index) for index in range(len(value))]
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a sequence of {what}, not {type(value).__name__}")
    entries = list(islice(value, most + 1))
    if len(entries) > most:
        raise ValueError(f"{name} has more than {most:,} entries")
    return entries


def parse_cut(stages: object, layers: int) -> tuple[int, ...]:
    """Return the number of layers in each stage."""
    cut: list[int] = []
    for index, stage in enumerate(_listed(stages, "stages", "stages", MOST_LAYERS)):
        members, first = _listed(stage, f"stages[{index}]", "indices", MOST_LAYERS), sum(cut)
        if not members or members != list(range(first, first + len(members))):
            raise ValueError(
                f"stages[{index}] must list consecutive layers from {first} on, not "
                f"{printable(repr(members))}"
            )
        cut.append(len(members))
    if sum(cut) != layers:
        raise ValueError(f"stages lists {sum(cut)} layers, but there are {layers}")
    return tuple(cut)


def _passes(cell: object, name: str) -> Iterator[Pass]:
    text = "" if cell is None else str(cell).strip().lstrip("\ufeff")
    for part in overlap[1].split(";") if (overlap := _OVERLAP.fullmatch(text)) else [text]:
        if found := _PASS.fullmatch(part):
            yield Pass(int(found[1]), Kind(found[2]), int(found[3]))
        elif not _NOT_A_PASS.fullmatch(part):
            raise ValueError(
                f"{name} is '{printable(text)}', which is not an action. Write a stage, then F, I, "
                "W or B, then a microbatch, such as 3F0."
            )


def parse_order(order: object, ranks: int) -> Order:
    """Return each rank's passes. Empty cells and rows, and communication, are skipped."""
    rows = []
    for rank, given in enumerate(_listed(order, "order", "rows", MOST_LAYERS)):
        cells = enumerate(_listed(given, f"order[{rank}]", "actions", 8 * MOST_FORWARDS))
        if row := [found for i, cell in cells for found in _passes(cell, f"order[{rank}][{i}]")]:
            rows.append(row)
    if len(rows) != ranks:
        raise ValueError(f"order has actions for {len(rows)} ranks, but ranks is {ranks}")
    return rows


def find_owners(problem: Problem, order: Order, stages: int) -> tuple[int, ...]:
    """Return each stage's rank, having checked that every pass is there exactly once."""
    owners: dict[int, int] = {}
    seen: dict[Pass, Pass] = {}  # each piece of work, and the pass that does it
    for rank, row in enumerate(order):
        for one in row:
            stage, kind, batch = one
            if stage >= stages or batch >= problem.microbatches:
                raise ValueError(
                    f"The order has {one}, but there are {stages} stages and "
                    f"{problem.microbatches} microbatches, counted from 0"
                )
            if owners.setdefault(stage, rank) != rank:
                raise ValueError(f"Stage {stage} is on rank {owners[stage]} and on rank {rank}")
            for part in _HALVES if kind is Kind.WHOLE else (kind,):
                if (work := Pass(stage, part, batch)) in seen:
                    raise ValueError(_repeated(seen[work], one))
                seen[work] = one
    if len(seen) < 3 * stages * problem.microbatches:
        wanted = product(range(stages), range(problem.microbatches), (Kind.FORWARD, *_HALVES))
        passes = (Pass(stage, kind, batch) for stage, batch, kind in wanted)
        raise ValueError(f"The order lacks {next(one for one in passes if one not in seen)}")
    return tuple(owners[stage] for stage in range(stages))


def _repeated(first: Pass, second: Pass) -> str:
    text = f"{second} repeats work that the order already has"
    if (first.kind, second.kind) == (Kind.WHOLE, Kind.WEIGHT):
        text += (
            f": {first} is the whole backward pass. If B means the input pass here, as in torch's "
            f"older CSV files, write I for it: {first._replace(kind=Kind.INPUT)}."
        )
    return text
