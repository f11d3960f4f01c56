"""Where torchtitan's matmuls run. With -s, this prints the shares in docs/performance.md."""

import torch.distributed as dist
from support import each
from support.ranks import on_ranks
from titan_rig import MICROBATCHES, TOKENS, VOCABULARY, job, planned, train

from stagegrad.integrations.torchtitan import use_stagegrad

PER_WEIGHT = 2 * MICROBATCHES * TOKENS
BLOCK_WEIGHTS = 4 * 256 * 256 + 3 * 256 * 768  # Llama's attention, and its feed-forward
ROUTER_WEIGHTS = 4 * 256


def count(schedule=None, **settings):
    """Train for a step. The first stage is left out, since all of its work is in W."""
    config = use_stagegrad(job(steps=1, **settings), schedule=schedule)
    run = train(config, count=lambda stage: stage.stage_index)
    if dist.get_rank() == 0:
        print(f"\n{settings}: {run.flops['W'] / run.flops.total():.0%} of the FLOPs in W")
    return run.flops


@each("remat", ["default", "full"])
@on_ranks(2)
def test_w_has_every_weight_matmul_of_the_blocks(remat):
    assert count(remat=remat)["W"] == PER_WEIGHT * 3 * BLOCK_WEIGHTS


@on_ranks(2)
def test_the_output_layer_is_in_w_unless_the_loss_is_chunked():
    flops = count(chunked=False)
    assert flops["W"] == flops["B"] == PER_WEIGHT * (3 * BLOCK_WEIGHTS + 256 * VOCABULARY)


@on_ranks(2)
def test_a_fitted_schedule_has_them_in_w_too():
    schedule = planned("line", 1)
    blocks = len(schedule.stages[1]) - 1
    split = sum("W" in action for action in schedule.actions[1])
    assert count(schedule)["W"] == 2 * TOKENS * split * blocks * BLOCK_WEIGHTS > 0


@on_ranks(2)
def test_of_a_mixture_of_experts_only_the_routers_stay_in_b():
    plain = count(model="moe", remat="none")
    assert plain["B"] - plain["W"] == 2 * PER_WEIGHT * 3 * ROUTER_WEIGHTS
    assert count(model="moe")["W"] == plain["W"]
