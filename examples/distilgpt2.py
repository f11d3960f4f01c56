"""Fine-tunes Hugging Face's distilgpt2 with `Pipeline`, from a checkpoint to a checkpoint.

    pip install transformers peft
    python examples/distilgpt2.py run --steps 10
    python examples/distilgpt2.py run --ranks 1
    torchrun --standalone --nproc-per-node 2 examples/distilgpt2.py adapter --lora

The second command resumes the first, on another number of ranks. The first run downloads the
model, about 350 MB.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common.answers import answers
from common.launch import launch, say
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from stagegrad.pipelining import Pipeline


def train(options: argparse.Namespace, device: torch.device) -> None:
    """Learn answers from Python's reference manual. Every rank runs the same code."""
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    rows, collate = answers(tokenizer), DataCollatorForSeq2Seq(tokenizer)
    batches = [collate(rows[first : first + 4]) for first in range(0, len(rows), 4)]

    config = AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if options.lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    pipeline = Pipeline(model, batches[0], microbatches=4, device=device)
    optimizer = torch.optim.AdamW(pipeline.parameters(), options.lr)
    pipeline.load_pretrained(options.model)
    checkpoint = options.folder / "checkpoint"
    done = pipeline.load_checkpoint(checkpoint, optimizer) if checkpoint.exists() else 0

    for step in range(done, options.steps):
        both = [batches[number % len(batches)] for number in (2 * step, 2 * step + 1)]
        labels = sum((batch["labels"][:, 1:] != -100).sum() for batch in both)
        loss = sum(pipeline.step(batch, num_items_in_batch=labels) for batch in both)
        pipeline.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step + 1:3}  loss {loss:.4f}")
    pipeline.save_checkpoint(checkpoint, optimizer, extra=max(done, options.steps))
    pipeline.save_pretrained(options.folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="to save to, and to resume from")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--lora", action="store_true", help="train and save only an adapter")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20, help="with those already done")
    arguments = parser.parse_args()
    launch(partial(train, arguments), arguments.ranks)
