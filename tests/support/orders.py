"""Random schedules: any cut, placement and order that does not deadlock."""

import random
import re
from itertools import pairwise

from stagegrad.schedules import Cost, fit, simulate


def random_schedule(seed, ranks, layers, microbatches):
    """Return a schedule whose microbatches, kinds of backward pass and times are all mixed."""
    draw = random.Random(seed)
    count = draw.randint(ranks, layers)
    owners = [*range(ranks), *(draw.randrange(ranks) for _ in range(count - ranks))]
    draw.shuffle(owners)
    edges = [0, *sorted(draw.sample(range(1, layers), count - 1)), layers]
    ready, rows = [(0, "F", number) for number in range(microbatches)], [[] for _ in range(ranks)]
    while ready:
        stage, kind, number = ready.pop(draw.randrange(len(ready)))
        rows[owners[stage]].append(f"{stage}{kind}{number}")
        if kind == "F" and stage + 1 < count:
            ready.append((stage + 1, "F", number))
        elif kind == "F" or (kind != "W" and stage):
            ready.append((stage - (kind != "F"), draw.choice("IB"), number))
        if kind == "I":
            ready.append((stage, "W", number))
    costs = [Cost(*(draw.choice([0, 1, 3]) for _ in "FBW"), 1, 1) for _ in range(layers)]
    stages = [range(*pair) for pair in pairwise(edges)]
    return simulate(costs, ranks, microbatches, rows, stages=stages, latency=draw.choice([0, 2]))


def one_layer_each(layers, ranks, microbatches=2):
    """Return a schedule with a cut after every layer, which goes round the ranks."""
    stages, rows = range(layers), [[] for _ in range(ranks)]
    for kind in "FIW":
        for number in range(microbatches):
            for stage in stages if kind == "F" else reversed(stages):
                rows[stage % ranks].append(f"{stage}{kind}{number}")
    return simulate([Cost(1, 1, 1, 1, 1)] * layers, ranks, microbatches, rows)


def with_grades(grades, ranks=1, microbatches=2):
    """Return a schedule with these grades, whose backward passes are split."""
    costs = [Cost(1, 1, 1, 1, 1, recompute=grade) for grade in grades]
    stages, batches = range(2 * ranks), range(microbatches)
    order = [
        [f"{stage}F{n}" for stage in stages[rank::ranks] for n in batches]
        + [
            f"{stage}{kind}{n}"
            for kind in "IW"
            for stage in stages[rank::ranks][::-1]
            for n in batches
        ]
        for rank in range(ranks)
    ]
    return simulate(costs, ranks, microbatches, order)


def least_memory(*arguments, **settings):
    try:
        fit(*arguments, memory=0, **settings)
    except ValueError as error:
        return int(re.search(r"least that would do is memory=(\d+)", str(error))[1])
    return 0
