"""Real checkpoints, fine-tuned by `Pipeline` and by `transformers`' own `Trainer`.

The first run downloads the two models, about 620 MB. With -s, this prints how close they come.
"""

import json
import os
import subprocess
import sys
from pydoc_data.topics import topics

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from support import each
from support.peaks import Peak
from support.ranks import on_ranks
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from stagegrad.pipelining import Pipeline

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
STEPS, WARMUP, ROWS, ACCUMULATED, RATE = 20, 3, 4, 2, 1e-4
EXAMPLES = 77  # so that an epoch's last batch has one row


def download(name):
    """In another process, since the other clients' tests keep this one offline."""
    files = ["*config.json", "tokenizer.json", "vocab.json", "merges.txt", "model.safetensors"]
    code = f"import huggingface_hub as hub; hub.snapshot_download({name!r}, allow_patterns={files})"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True
    )


def config_of(name):
    config = AutoConfig.from_pretrained(name)
    config.update({key: 0.0 for key in vars(config) if "dropout" in key or "pdrop" in key})
    return config


def data(name):
    """Return rows in which only the answer has labels, and their collator."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token, rows = tokenizer.eos_token, []
    for number, (topic, text) in enumerate(sorted(topics.items())[:EXAMPLES]):
        question = tokenizer(f"Explain {topic}:")["input_ids"][-4:]
        answer = tokenizer(" ".join(text.split()[10:30]))["input_ids"][: 1 + number * 3 % 8]
        rows.append({"input_ids": question + answer, "labels": [-100] * len(question) + answer})
    assert len(rows) == EXAMPLES
    return rows, transformers.DataCollatorForSeq2Seq(tokenizer)


def batches_of(name):
    rows, collate = data(name)
    return [collate(rows[first : first + ROWS]) for first in range(0, len(rows), ROWS)]


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))


def trainer_losses(name, lora, folder):
    model = AutoModelForCausalLM.from_pretrained(name, config=config_of(name), dtype=torch.float32)
    if lora:
        (model := with_lora(model)).save_pretrained(folder / "first adapter")
    arguments = transformers.TrainingArguments(
        folder / "trainer",
        max_steps=STEPS,
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=ACCUMULATED,
        learning_rate=RATE,
        warmup_steps=WARMUP,
        max_grad_norm=1.0,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    rows, collate = data(name)
    trainer = transformers.Trainer(model, arguments, collate, rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


class Run:
    """A pipeline from the meta device, with the optimizer and the schedule that `Trainer` has."""

    def __init__(self, name, lora, share=None):
        self.batches = batches_of(name)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config_of(name), dtype=torch.float32)
        self.whole_bytes = sum(weight.nbytes for weight in model.parameters())
        copies = 1 if lora else 4  # with the gradients and Adam's state
        limit = share and share * copies * self.whole_bytes
        model = with_lora(model) if lora else model
        self.pipeline = Pipeline(model, self.batches[0], microbatches=2, device_memory=limit)
        weights = [{"params": self.pipeline.parameters()}]
        self.optimizer = torch.optim.AdamW(weights, RATE, weight_decay=0, fused=True)
        self.scheduler = transformers.get_linear_schedule_with_warmup(self.optimizer, WARMUP, STEPS)

    def step(self, number):
        first = number * ACCUMULATED % len(self.batches)
        batches = self.batches[first : first + ACCUMULATED]
        count = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
        loss = sum(self.pipeline.step(batch, num_items_in_batch=count) for batch in batches)
        self.pipeline.clip_grad_norm_(1.0)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return float(loss)


@on_ranks(2)
def first_half(name, lora, folder):
    run = Run(name, lora, share=0.9)  # or the fastest cut may give one rank all the weights
    with Peak() as loading:
        run.pipeline.load_pretrained(name)
    if lora:
        run.pipeline.load_pretrained(folder / "first adapter")
    losses = [run.step(number) for number in range(STEPS // 2)]
    with Peak() as saving:
        run.pipeline.save_checkpoint(folder / "run", run.optimizer, run.scheduler.state_dict())
        run.pipeline.save_pretrained(folder / "saved")
    own = sum(weight.nbytes for weight in run.pipeline.parameters())
    result = {
        "losses": losses,
        "evaluated": float(run.pipeline.evaluate(run.batches[0])),
        "share held": (own + max(loading.bytes, saving.bytes)) / run.whole_bytes,
    }
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(result))


@pytest.mark.multiprocess
@pytest.mark.timeout(900)
@each("lora", [False, True], ids=["full", "lora"])
@each("name", MODELS, ids=lambda name: name.partition("/")[2])
def test_the_losses_are_the_trainer_s(name, lora, tmp_path):
    download(name)
    want = trainer_losses(name, lora, tmp_path)
    first_half(name=name, lora=lora, folder=tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]

    alone = Run(name, lora)
    alone.scheduler.load_state_dict(
        alone.pipeline.load_checkpoint(tmp_path / "run", alone.optimizer)
    )
    got = ranks[0]["losses"] + [alone.step(number) for number in range(STEPS // 2, STEPS)]
    held = max(rank["share held"] for rank in ranks)
    furthest = max(abs(one - other) for one, other in zip(got, want, strict=True))
    print(f"{name}, {lora=}: losses within {furthest:.1e}; a rank held {held:.0%} of the weights")
    assert got == pytest.approx(want, abs=1e-4, rel=0)

    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype=torch.float32)
    with torch.no_grad():
        assert float(saved(**alone.batches[0]).loss) == pytest.approx(
            ranks[0]["evaluated"], abs=1e-5
        )
    assert held < 1
