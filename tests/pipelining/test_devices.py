"""Each rank takes its own device, here of GPUs that are only pretended."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import each

from stagegrad._torch.releases import since
from stagegrad.pipelining import init_distributed


@contextlib.contextmanager
def launched(rank, ranks, gpus):
    """Yield the mocks that make a device current, and that start the group."""
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in names.items()}),
        mock.patch.multiple(
            torch.accelerator,
            current_accelerator=lambda **_: torch.device("cuda"),
            current_device_index=lambda: 0,
            device_count=lambda: gpus,
            set_device_index=mock.DEFAULT,
        ) as made,
        mock.patch.object(dist, "init_process_group") as start,
    ):
        yield made["set_device_index"], start


@each("asked, index", [(None, 3), ("cuda", 3), ("cuda:5", 5)])
def test_a_rank_takes_its_local_gpu(asked, index):
    with launched(3, 8, 8) as (choose, start):
        assert init_distributed(asked) == torch.device("cuda", index)
    choose.assert_called_once_with(index)
    lazy = mock.call("nccl-lazy", device_id=torch.device("cuda", index))
    assert start.mock_calls == [lazy if since(2, 15) else mock.call("nccl")]


def test_two_ranks_never_share_a_gpu():
    with launched(1, 2, 1) as (_, start):
        assert init_distributed() == torch.device("cpu")
        with pytest.raises(ValueError, match="2 ranks and 1 cuda devices"):
            init_distributed("cuda")
    start.assert_called_once_with("gloo")


def test_a_lone_process_starts_no_group():
    init_distributed("cpu")
    assert not dist.is_initialized()
