"""A simulator and an exact solver that share no code with the planner, and random problems."""

import dataclasses
import itertools
import math
import random
import re

import networkx as nx

from stagegrad.schedules import Cost


def parsed(actions):
    pattern = re.compile(r"(\d+)([FIWB])(\d+)")
    groups = [[pattern.fullmatch(action).groups() for action in row] for row in actions]
    return [[(int(stage), kind, int(batch)) for stage, kind, batch in row] for row in groups]


def total(layers, stage, field):
    return sum(getattr(layers[index], field) for index in stage)


def peak_inside(own, kind, given):
    """Return the most that a stage's layers hold during a pass, by walking through them."""
    held = [layer.held_after_forward for layer in own]
    held[0] += given * (held[0] < own[0].sent)
    peaks = []
    for index in reversed(range(len(own))):
        left = own[index].held_after_input if kind == "I" else 0
        held[index] = max(held[index], left)
        peaks.append(sum(held) + own[index].transient)
        held[index] = left
    return max(peaks)


def replay(layers, schedule, latency=0.0, overhead=0.0, bandwidth=None, parameter_copies=0):
    """Return the step's time, as the longest path of a graph, and each rank's peak memory.

    The peaks are those of passes in `schedule.program`'s turns, which decide when a buffer is made.
    """
    stages, rows = schedule.stages, parsed(schedule.actions)
    assert list(itertools.chain(*stages)) == list(range(len(layers))) and all(stages)
    owner = {stage: rank for rank, row in enumerate(rows) for stage, _, _ in row}
    assert all(owner[stage] == rank for rank, row in enumerate(rows) for stage, _, _ in row)
    node_of, took, graph = {}, {}, nx.DiGraph()
    for node in itertools.chain(*rows):
        stage, kind, batch = node
        for part in kind.replace("B", "IW"):
            assert node_of.setdefault((stage, part, batch), node) is node
        f, i, w = (total(layers, stages[stage], field) for field in Cost.__match_args__[:3])
        i, w = (i, w) if stage else (0, i + w)
        took[node] = overhead + {"F": f, "I": i, "W": w, "B": i + w}[kind]
    assert len(node_of) == 3 * len(stages) * schedule.microbatches

    def hop(setting, one, other, worst):
        setting = setting if isinstance(setting, list) else [setting] * len(rows)
        low, high = sorted((one, other))
        if high - low == 1:
            return setting[low]
        return setting[-1] if high - low == len(rows) - 1 else worst(setting)

    def depends(later, earlier, wait=0):
        if later != earlier:
            graph.add_edge(earlier, later, wait=wait)

    for rank, row in enumerate(rows):
        sends, on_link = [], {}
        for position, node in enumerate(row):
            stage, kind, batch = node
            if position:
                depends(node, row[position - 1])
            if len(sends) > 2:
                depends(node, sends[-3])
            if kind != "F":
                depends(node, node_of[stage, "I" if kind == "W" else "F", batch])
            target = stage + 1 if kind == "F" else stage - 1
            if kind == "W" or target not in owner:
                continue
            fed = node_of[target, "F" if kind == "F" else "I", batch]
            if owner[target] == rank:
                depends(fed, node)
                continue
            transfer, sent = ("send", node), layers[stages[min(stage, target)][-1]].sent
            took[transfer] = sent / hop(bandwidth or math.inf, rank, owner[target], min)
            depends(transfer, node)
            depends(transfer, on_link.get(owner[target], node))
            depends(fed, transfer, hop(latency, rank, owner[target], max))
            sends.append(transfer)
            on_link[owner[target]] = transfer
    end = {}
    for node in nx.topological_sort(graph):  # raises on a deadlock
        starts = (end[earlier] + wait for earlier, _, wait in graph.in_edges(node, "wait"))
        end[node] = max(starts, default=0) + took[node]

    computes = [s for row in schedule.program.instructions for s in row if hasattr(s, "turn")]
    turns = [(s.stage, s.kind.value, s.microbatch) for s in sorted(computes, key=lambda s: s.turn)]
    assert all(end[a] <= end[b] + 1e-9 * max(end.values()) for a, b in itertools.pairwise(turns))
    peaks = _peaks(layers, stages, owner, turns)
    for stage, rank in owner.items():
        peaks[rank] += parameter_copies * total(layers, stages[stage], "parameters")
    return max(end.values()), tuple(peaks)


def _peaks(layers, stages, owner, turns):
    """Keep a table of what is alive on each rank."""
    ranks = range(max(owner.values()) + 1)
    alive, sends, peaks = [{} for _ in ranks], [[] for _ in ranks], [0 for _ in ranks]
    has_working_memory = any(layer.sent or layer.transient for layer in layers)

    def note(rank, more=0):
        peaks[rank] = max(peaks[rank], sum(alive[rank].values()) + more)

    for stage, kind, batch in turns:
        rank, own = owner[stage], [layers[index] for index in stages[stage]]
        here, given = alive[rank], layers[stages[stage][0] - 1].sent if stage else 0
        if len(sends[rank]) > 2:
            del here[sends[rank].pop(0)]
        before = here.pop(("graph", stage, batch), 0)
        if stage == 0 and kind == "I":
            note(rank, after := before)
        elif stage and kind == "W":
            note(rank, before + max(layer.transient for layer in own))
        else:
            after = given + total(layers, stages[stage], "held_after_input")
            inside = peak_inside(own, kind, given)
            note(rank, inside if has_working_memory or kind != "I" else max(before, after))
        if kind == "F":
            copied = given * (own[0].held_after_forward < own[0].sent)
            here["graph", stage, batch] = copied + sum(one.held_after_forward for one in own)
        elif stage or kind != "I":
            here.pop(("F", stage, batch), None)
            here.pop(("I", stage, batch), None)
        if kind == "I":
            here["graph", stage, batch] = after
        target, size = (stage + 1, own[-1].sent) if kind == "F" else (stage - 1, given)
        if kind == "W" or target not in owner or (kind == "F" and owner[target] == rank):
            continue
        alive[owner[target]]["F" if kind == "F" else "I", target, batch] = size
        if owner[target] != rank:
            note(owner[target])
            here["send", stage, kind, batch] = size
            sends[rank].append(("send", stage, kind, batch))
            note(rank, size * (kind != "F"))  # a gradient, while it is copied
    return peaks


def random_problem(seed):
    """Return the layers, the ranks, the microbatches and the other settings."""
    draw = random.Random(seed)
    ranks, microbatches = draw.randint(1, 4), draw.randint(1, 6)

    def some(most):
        return draw.choice([0, 1, 1, 1, 1]) * draw.randint(1, most)

    def layer():
        extras = {name: some(4) for name in ("sent", "transient", "parameters") if seed % 2}
        times = (some(1000) / 997 for _ in range(3))
        return Cost(*times, some(10), some(draw.choice([5, 40])), **extras)

    kinds = [layer() for _ in range(draw.choice([1, 2, 12]))]
    layers = draw.choices(kinds, k=draw.randint(ranks, 4 * ranks))
    settings = {"latency": some(10) / 20, "overhead": some(10) / 100}
    if seed % 2:
        settings |= {"bandwidth": draw.choice([None, 7]), "parameter_copies": draw.randint(0, 2)}
    if seed % 6 == 5:
        settings["latency"] = [some(10) / 20 for _ in range(ranks)]
        settings["bandwidth"] = [draw.choice([1, 7, 50]) for _ in range(ranks)]
    return layers, ranks, microbatches, settings


def with_alternatives(layers, seed):
    """Return the layers with some other grades each, of which some are of no use."""
    draw, graded = random.Random(seed), {}
    for layer in dict.fromkeys(layers):
        alternatives = [
            dataclasses.replace(
                layer,
                input_pass=layer.input_pass * 0.99 + draw.randint(0, 500) / 997,
                held_after_forward=draw.randint(0, layer.held_after_forward + 1),
                held_after_input=draw.choice([layer.held_after_input, draw.randint(0, 10)]),
                transient=layer.transient + draw.choice([0, 0, 5]),
                recompute=grade,
            )
            for grade in draw.sample(["cheap", "matmuls", "all"], draw.choice([0, 1, 2, 3, 3]))
        ]
        graded[layer] = dataclasses.replace(layer, alternatives=alternatives)
    return [graded[layer] for layer in layers]


def at_grades(layers, grades):
    return [
        next(cost for cost in (layer, *layer.alternatives) if cost.recompute == grade)
        for layer, grade in zip(layers, grades, strict=True)
    ]


def cuts(layers, stages):
    for edges in itertools.combinations(range(1, layers), stages - 1):
        yield [range(start, stop) for start, stop in itertools.pairwise([0, *edges, layers])]


def placements(ranks, layers):
    """Yield each stage's rank, for the line and every V and loop."""
    there = list(range(ranks))
    yield there
    for laps in range(2, layers // ranks + 1):
        yield there * laps
        yield ((there + there[::-1]) * laps)[: ranks * laps]


def optimum(layers, stages, owners, microbatches, latency=0, overhead=0, memory=None):
    """Return the least time of any order, or None. Every number must be a positive integer."""
    from ortools.sat.python import cp_model

    model, horizon = cp_model.CpModel(), 1000
    bars, holds = ({rank: [] for rank in owners} for _ in range(2))

    def moment():
        return model.new_int_var(0, horizon, "")

    def run(stage, ready, took):
        start, end = moment(), moment()
        bars[owners[stage]].append(model.new_interval_var(start, took, end, ""))
        model.add(start >= ready)
        model.add(finish >= end)
        return start, end

    def hold(stage, since, until, size):
        holds[owners[stage]].append((model.new_interval_var(since, moment(), until, ""), size))

    def delay(stage):
        return latency if stage and owners[stage - 1] != owners[stage] else 0

    finish, entered = moment(), 0
    costs = [[int(total(layers, s, field)) for field in Cost.__match_args__] for s in stages]
    for _ in range(microbatches):
        ready, begun = entered, []  # the microbatches are alike, so they may enter in order
        for stage, (f, *_) in enumerate(costs):
            start, ready = run(stage, ready + delay(stage), f + overhead)
            begun.append(start)
        entered = begun[0]
        for stage, (_, i, w, after_f, after_i) in reversed(list(enumerate(costs))):
            # A whole backward pass is an input pass that does W's work too, and then an empty W.
            split = model.new_int_var(0, 1 if stage else 0, "")
            start, end = run(stage, ready, i + w + overhead - w * split)
            later = run(stage, end, (w + overhead) * split)[0]
            hold(stage, begun[stage], start, after_f)
            hold(stage, start, later, after_i * split)
            ready = end + delay(stage)
    for rank, own in bars.items():
        model.add_no_overlap(own)
        if memory is not None:
            model.add_cumulative(*zip(*holds[rank], strict=True), memory)
    model.minimize(finish)
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.linearization_level = 0
    status = solver.solve(model)
    assert status in (cp_model.OPTIMAL, cp_model.INFEASIBLE)
    return solver.value(finish) if status == cp_model.OPTIMAL else None
