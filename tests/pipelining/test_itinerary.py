"""The order of a fitted schedule's messages, under the strictest transport."""

from itertools import pairwise

from support import each
from support.orders import random_schedule

from stagegrad.pipelining._runtime.itinerary import itineraries


def events(itinerary, owners):
    """Yield a rank's messages as (its peer, the pass that they feed), in the order of posting."""
    posted = 0
    for leg in itinerary.legs:
        assert leg.due <= leg.ahead
        if leg.due:
            kind = "F" if leg.kind == "F" else "I"
            assert itinerary.receives[leg.due - 1] == (leg.stage, kind, leg.microbatch)
        for stage, kind, number in itinerary.receives[posted : leg.ahead]:
            yield owners[stage - 1 if kind == "F" else stage + 1], (stage, kind, number)
        posted = leg.ahead
        if leg.sends:
            stage, kind = (leg.stage + 1, "F") if leg.kind == "F" else (leg.stage - 1, "I")
            yield owners[stage], (stage, kind, leg.microbatch)
    assert posted == len(itinerary.receives)


@each("has_backward", [True, False])
def test_no_deadlock_when_each_message_blocks_both_of_its_ranks(has_backward):
    for seed in range(300):
        schedule = random_schedule(seed, 2 + seed % 4, 9, 1 + seed % 5)
        found = itineraries(schedule, has_backward=has_backward)
        for (legs, _), row in zip(found, schedule.actions, strict=True):
            wanted = [action for action in row if has_backward or "F" in action]
            assert [f"{leg.stage}{leg.kind}{leg.microbatch}" for leg in legs] == wanted
        queues = [list(events(itinerary, schedule.placement)) for itinerary in found]
        owners = schedule.placement
        crossings = sum(a != b for a, b in pairwise(owners))
        assert sum(map(len, queues)) == 2 * crossings * schedule.microbatches * (1 + has_backward)
        while any(queues):
            heads = [(rank, *queue[0]) for rank, queue in enumerate(queues) if queue]
            matched = [rank for rank, peer, message in heads if (peer, rank, message) in heads]
            assert matched, seed
            for rank in matched:
                del queues[rank][0]
