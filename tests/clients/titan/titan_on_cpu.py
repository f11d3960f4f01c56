"""What torchtitan needs of an accelerator, for the CPU. Import this before torchtitan.

The shims replace attention's kernels, and no model, loss, parallelism or training code.
"""

import os
import types

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import flex_attention as flex
from torchtitan.tools import utils


def nothing(*args, **kwargs):
    return None


os.environ["LOCAL_RANK"] = "0"
utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    set_device=nothing,
    current_device=lambda: 0,
    get_device_name=lambda _: "cpu",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=2**30),
    memory_stats=lambda _: {},
    reset_peak_memory_stats=nothing,
    empty_cache=nothing,
    synchronize=nothing,
)
utils.get_local_device = lambda: torch.device("cpu")
utils.get_peak_flops = lambda _: 1e12

# gloo cannot multiply as it reduces, which FSDP2 asks for once it has a factor, even of 1.
_set_factor = FSDPModule.set_gradient_divide_factor


def set_factor_and_only_sum(module, factor):
    _set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)


FSDPModule.set_gradient_divide_factor = set_factor_and_only_sum


def all_to_all(outputs, inputs, group):
    """gloo takes a list only if its tensors have one size."""
    joined, sizes = torch.cat(outputs), [len(one) for one in outputs]
    dist.all_to_all_single(joined, torch.cat(inputs), sizes, [len(one) for one in inputs], group)
    for output, part in zip(outputs, joined.split(sizes), strict=True):
        output.copy_(part)


dist.all_to_all = all_to_all


def attend_within_documents(q, k, v, offsets, *_, scale, enable_gqa=False, **__):
    """What `varlen_attn` computes under a causal window."""
    documents = torch.bucketize(torch.arange(len(q)), offsets, right=True)
    mask = (documents[:, None] == documents).tril()
    heads = (one.transpose(0, 1)[None] for one in (q, k, v))
    output = F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa)
    return output[0].transpose(0, 1)


def run_attention_without_kernels():
    """Neither kind has a backward kernel on a CPU. FlexAttention has a reference in torch."""
    from torchtitan.models.common.attention import attention

    attention.varlen_attn = attend_within_documents
    flex._validate_device = nothing
    attention.FlexInnerAttention._compiled_flex_attn = torch.compile(
        flex.flex_attention, backend="aot_eager"
    )
    attention._compiled_create_block_mask = flex.create_block_mask
