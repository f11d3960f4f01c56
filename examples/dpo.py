"""Direct preference optimization with `Pipeline`: `predict`, `Microbatches` and metrics.

    pip install transformers
    python examples/dpo.py

Each microbatch is a pair of answers to one question, padded only to its own length. The model
learns to prefer an answer to the same one with its tokens reversed. The first run downloads
distilgpt2, about 350 MB.
"""

import argparse
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common.answers import answers
from common.launch import launch, say
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from stagegrad.pipelining import Microbatches, Pipeline

PAIRS, BETA = 4, 0.1


def pair(row: dict[str, list[int]]) -> tuple[Tensor, Tensor]:
    """Return the tokens and the labels of a chosen answer and of a rejected one."""
    tokens, labels = (torch.tensor([row[key]] * 2) for key in ("input_ids", "labels"))
    is_answer = labels[1] != -100
    tokens[1, is_answer] = labels[1, is_answer] = labels[0, is_answer].flip(0)
    return tokens, labels


def log_probability(logits: Tensor, labels: Tensor) -> Tensor:
    """Return that of each row's answer."""
    return -F.cross_entropy(logits[:, :-1].mT.float(), labels[:, 1:], reduction="none").sum(1)


def dpo_loss(logits: Tensor, target: tuple[Tensor, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """Return a pair's loss, and its margin as a metric."""
    labels, reference = target
    chosen, rejected = BETA * (log_probability(logits, labels) - reference)
    return -F.logsigmoid(chosen - rejected), {"margin": chosen - rejected}


def train(options: argparse.Namespace, device: torch.device) -> None:
    """Take a few steps on one batch of pairs. Every rank runs the same code."""
    rows = answers(AutoTokenizer.from_pretrained(options.model))[:PAIRS]
    x, labels = (Microbatches(list(parts)) for parts in zip(*map(pair, rows), strict=True))

    config = AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.eval()  # with dropout, the policy would differ from the reference by chance
    example = Microbatches([(part, torch.zeros(2)) for part in labels])
    pipeline = Pipeline(
        model, x, target=example, loss_fn=dpo_loss, microbatches=PAIRS, device=device
    )
    pipeline.load_pretrained(options.model)
    optimizer = torch.optim.AdamW(pipeline.parameters(), options.lr)

    # The reference is the model before training. `fn` spares sending the logits to every rank.
    reference = pipeline.predict(x, labels, fn=log_probability)
    target = Microbatches(list(zip(labels, reference.chunk(PAIRS), strict=True)))
    for step in range(1, options.steps + 1):
        loss = pipeline.step(x, target)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step:3}  loss {loss:.4f}  margin {pipeline.metrics['margin']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    launch(partial(train, arguments), arguments.ranks)
