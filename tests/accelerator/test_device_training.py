"""`Pipeline`'s training loop on an accelerator, beside the uncut model on the CPU."""

import copy
import functools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import each, simulator
from support.accelerators import count_waits, device_grid, on_accelerators
from support.orders import one_layer_each, with_grades
from support.twins import SharedFolder
from torch import nn

from stagegrad.pipelining import Pipeline

transformers = pytest.importorskip("transformers")  # `make test-gpu` installs nothing

from support import spread  # noqa: E402
from support.language_models import BLOCKS, language_model, tokens  # noqa: E402

ROOT = Path(__file__).resolve().parents[2]


def build(device, model, x, **options):
    group, _ = device_grid(device, dist.get_world_size())
    return Pipeline(model, x, group=group, device=device, **options)


def assert_step(pipeline, uncut, loss, want):
    want.backward()
    torch.testing.assert_close(loss.cpu(), want.detach())
    for name, weight in pipeline.named_parameters():
        assert weight.device == loss.device
        torch.testing.assert_close(weight.grad.cpu(), uncut.get_parameter(name).grad)


def collated(seed, has_mask=True):
    x, _, mask = tokens(seed)
    return {"input_ids": x, "labels": x.masked_fill(mask == 0, -100)} | (
        {"attention_mask": mask} if has_mask else {}
    )


def assert_the_host_runs_ahead(device, has_mask):
    model = language_model("llama", tie_word_embeddings=True)
    uncut, schedule = copy.deepcopy(model), one_layer_each(BLOCKS + 2, dist.get_world_size(), 4)
    pipeline = build(device, model, collated(0, has_mask), schedule=schedule)
    for step, place in enumerate(["cpu", "cpu", device]):
        batch, losses = collated(step, has_mask), []
        given = {name: value.to(place) for name, value in batch.items()}
        waits = count_waits(lambda: losses.append(pipeline.step(given)))  # noqa: B023
        assert_step(pipeline, uncut, losses[0], uncut(**batch).loss)
        assert waits <= 2 or step == 0


@each("has_mask", [True, False])
@on_accelerators()
def test_the_host_waits_twice_in_a_step_on_one_rank(device, has_mask):
    assert_the_host_runs_ahead(device, has_mask)


@on_accelerators(ranks=2)
def test_the_host_waits_twice_in_a_step_on_two_ranks(device):
    assert_the_host_runs_ahead(device, has_mask=True)


@on_accelerators(ranks=2)
def test_the_host_waits_twice_in_a_step_with_a_spread_output_layer(device):
    group, _ = device_grid(device, 2)
    model = language_model("llama", tie_word_embeddings=True)
    pipeline, uncut = spread.spread(model, collated(0), group=group, device=device)
    for step in range(2):
        batch, losses = collated(step), []
        waits = count_waits(lambda: losses.append(pipeline.step(batch)))  # noqa: B023
        spread.assert_step(pipeline, uncut, losses[0], uncut(**batch).loss)
        assert waits <= 2 or step == 0


@on_accelerators(ranks=2)
def test_recomputation_keeps_the_masks_and_makes_the_host_wait_no_more(device):
    x, _, mask = tokens(0, length=32, rows=16)
    batch, found, waits = {"input_ids": x, "attention_mask": mask, "labels": x}, [], []
    for grades in ["none"] * 3, ["cheap", "all", "cheap"]:
        model = language_model("gpt2", resid_pdrop=0.3, attn_pdrop=0.3)
        pipeline = build(device, model, batch, schedule=with_grades(["none", *grades, "none"], 2))
        torch.default_generator.manual_seed(0)
        pipeline.step(batch)
        waits.append(count_waits(functools.partial(pipeline.step, batch)))
        found.append([weight.grad.cpu() for weight in pipeline.parameters()])
    torch.testing.assert_close(*found)  # a real device's atomic additions may move the last bits
    assert max(waits) <= 2


class Skipping(nn.Module):
    """Its blocks are no chain, and one value that crosses the cuts has a dtype that NCCL lacks."""

    def __init__(self, rate):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Dropout(rate)) for _ in "ab")

    def forward(self, x):
        x = skip = self.first(x)
        tags = (4 * skip).to(torch.int16)
        for block in self.blocks:
            x = block(x)
        return x * tags + skip


@on_accelerators(ranks=2)
def test_the_general_cut_and_random_streams(device):
    x, model = torch.randn(8, 4), Skipping(0.0)
    uncut, options = copy.deepcopy(model), {"target": x, "loss_fn": F.mse_loss}
    pipeline = build(device, model, x, microbatches=4, **options)
    assert_step(pipeline, uncut, pipeline.step(x, x), F.mse_loss(uncut(x), x))

    pipeline, outputs = build(device, Skipping(0.5), x, microbatches=4, **options), []
    before = torch.get_device_module(device).get_rng_state()
    for seed in 0, 0, 1:
        torch.default_generator.manual_seed(seed)
        outputs.append(pipeline.predict(x).cpu())
    assert [torch.equal(outputs[0], one) for one in outputs] == [True, True, False]
    assert torch.equal(torch.get_device_module(device).get_rng_state(), before)


@on_accelerators(ranks=2)
def test_from_a_checkpoint_to_a_checkpoint(device):
    source, batch = language_model("gpt2"), collated(0)
    with SharedFolder() as folder:
        source.save_pretrained(f"{folder}/{dist.get_rank()}")
        with torch.device("meta"):
            model = language_model("gpt2")
        pipeline = build(device, model, batch, schedule=one_layer_each(BLOCKS + 2, 2))
        pipeline.load_pretrained(f"{folder}/0")
        assert_step(pipeline, source, pipeline.step(batch), source(**batch).loss)
        (optimizer := torch.optim.AdamW(pipeline.parameters(), 0.1)).step()
        trained = pipeline.evaluate(batch).cpu()
        pipeline.save_checkpoint(f"{folder}/run", optimizer)
        optimizer.step()
        pipeline.load_checkpoint(f"{folder}/run", optimizer)
        pipeline.save_pretrained(f"{folder}/tuned")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/tuned")
        torch.testing.assert_close(loaded(**batch).loss.detach(), trained)


@pytest.mark.multiprocess
@pytest.mark.simulated
def test_the_readme_s_code_takes_a_device_for_each_rank():
    simulator.build.library()
    samples = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)
    check = "print(*{weight.device for weight in pipeline.parameters()}, loss.item())"
    source = "\n".join(["from support import simulator", "simulator.load()", *samples, check])
    # As torchrun's agent does, but on loopback alone.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_RUN_ID": "test"}
    shared |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_USE_AGENT_STORE": True}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = []
    try:
        for rank in range(2):
            own = {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            command = [sys.executable, "-c", source]
            processes.append(subprocess.Popen(command, env=os.environ | own, **pipes))
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert "runs on sim, over simulated" in outputs[0], outputs
    (first, loss), second = (output.split()[-2:] for output in outputs)
    assert (first, second) == ("sim:0", ["sim:1", loss]), outputs
