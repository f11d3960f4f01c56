"""The host time that a stage spends on the Python of the blocks before it.

Each model has 32 tiny blocks. The stage that has only the last of them replays all the others, and
its time is compared with that of the stage that has only the first. Compared with the block alone,
it also includes the masks and the positions, which every stage computes.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bench.harness import Benchmark, Trial, markdown, pair, unit
from stagegrad._partition.calls import Carried, Task
from stagegrad._partition.layers import cut_model

BLOCKS, WIDTH, WORDS = 32, 16, 64


class _Summing(nn.Module):
    """Adds a term to the loss after each block."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(BLOCKS)
        )

    def forward(self, input_ids: Tensor, **_: Any) -> dict[str, Any]:
        hidden, loss = self.table(input_ids), 0
        for block in self.layers:
            hidden = block(hidden)
            loss = loss + hidden.square().mean()
        return {"loss": loss}


def _language_model(kind: str, **settings: Any) -> nn.Module:
    import transformers

    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": BLOCKS}
    sizes |= {"intermediate_size": WIDTH, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    model: nn.Module = transformers.AutoModelForCausalLM.from_config(config)
    return model


MODELS: dict[str, Callable[[], nn.Module]] = {
    "Llama": lambda: _language_model("llama"),
    "GPT-2": lambda: _language_model("gpt2", bos_token_id=0, eos_token_id=0),
    "A term for the loss after each block": _Summing,
    "Mixtral with its balance loss": lambda: _language_model("mixtral", output_router_logits=True),
}


def _timed(call: Callable[[], object]) -> Trial:
    def trial() -> list[float]:
        start = time.thread_time()
        call()
        return [time.thread_time() - start]

    return trial


def overheads(name: str, device: torch.device) -> tuple[float, float, int]:
    """Return the last block's stage's seconds beyond the first's and beyond the block's own.

    The third figure is the bytes of the note that it receives.
    """
    model = MODELS[name]().to(device).train()
    tokens = torch.randint(WORDS, (1, 8), device=device)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    task = Task((), inputs, None, lambda output, _: output["loss"])
    layers = cut_model(model, task, device)

    def stage_of(layer: int) -> tuple[Trial, str]:
        before, stage = layers.part(range(layer)), layers.part(range(layer, layer + 1))
        sent = before.run(before.module, None, task)
        received = Carried(tuple(one.detach().requires_grad_() for one in sent.tensors), sent.note)
        return _timed(lambda: stage.run(stage.module, received, task)), sent.note

    calls = []
    block = next(one for one in model.modules() if isinstance(one, nn.ModuleList))[-1]
    with block.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True):
        model(**inputs)
    _, args, kwargs = calls[0]
    (first, _), (last, note) = stage_of(1), stage_of(BLOCKS)
    replay, whole = pair(last, first), pair(last, _timed(lambda: block(*args, **kwargs)))
    return replay.seconds(0) - replay.baseline(), whole.seconds(0) - whole.baseline(), len(note)


class Tape(Benchmark):
    """For asv."""

    params = (["cpu"], list(MODELS))
    param_names = ("device", "model")

    @unit("seconds")
    def track_replay(self, device: str, name: str) -> float:
        return overheads(name, self.device)[0]


def table(device: torch.device) -> str:
    """Return a row for each model."""
    found = {name: overheads(name, device) for name in MODELS}
    rows = [(name, 1e3 * one[0], 1e3 * one[1], f"{one[2]:,}") for name, one in found.items()]
    header = ["Model", "replaying 31 blocks, ms", "all beyond the block, ms", "tape, bytes"]
    return markdown(header, rows)
