"""Runs the examples briefly, as a user would, and reads their verdicts."""

import math
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.language_models import language_model

pytestmark = pytest.mark.multiprocess

EXAMPLES = Path(__file__).parents[2] / "examples"
TIMEOUT = 180
GRADIENTS_EQUAL = "Gradients equal torch.autograd.grad's"


def run(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # its ranks too
            raise
    assert process.returncode == 0, output
    return output


def assert_loss_falls(output):
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first - 0.1, output


def test_demo_trains_verifies_compares_and_draws(tmp_path):
    picture = tmp_path / "steps.png"
    sizes = ["--steps", 6, "--rounds", 1, "--width", 32, "--layers", 4, "--vocabulary", 256]
    output = run("demo.py", *sizes, "--timeline", picture)
    assert GRADIENTS_EQUAL in output
    assert_loss_falls(output)
    assert "Simulated step" in output
    rows = {line[:12].strip(): line[12:].split() for line in output.splitlines()[-3:]}
    assert list(rows) == ["torch 1F1B", "torch ZBV", "Pipeline"]
    assert rows["torch 1F1B"][1] == "1.00"
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_handwritten_schedule_matches_one_process():
    output = run("zb_h1.py", "--steps", 4)
    assert GRADIENTS_EQUAL in output
    assert_loss_falls(output)


def test_overlapped_updates_match_an_ordinary_loop():
    output = run("overlap.py", "--steps", 6, "--width", 64)
    assert "Weights equal an ordinary loop's, bit for bit" in output
    assert_loss_falls(output)


@pytest.fixture
def tiny_model(tmp_path):
    """A folder to stand for distilgpt2's, with a token for each byte."""
    tokenizer = transformers.ByT5Tokenizer()
    model = language_model("gpt2", vocab_size=len(tokenizer), max_position_embeddings=64)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_fine_tuning_resumes_on_one_rank_and_saves_a_model(tiny_model, tmp_path):
    arguments = ["distilgpt2.py", tmp_path / "run", "--model", tiny_model, "--lr", 0.01]
    output = run(*arguments, "--steps", 2) + run(*arguments, "--steps", 4, "--ranks", 1)
    assert re.findall(r"step +(\d+)  loss", output) == ["1", "2", "3", "4"]
    assert_loss_falls(output)
    before, after = map(
        transformers.GPT2LMHeadModel.from_pretrained, (tiny_model, tmp_path / "run")
    )
    assert not any(map(torch.equal, before.parameters(), after.parameters()))


def test_dpo_starts_from_its_reference_and_learns(tiny_model):
    output = run("dpo.py", "--model", tiny_model, "--lr", 0.02, "--steps", 6)
    assert f"loss {math.log(2):.4f}" in re.search(r"step +1 .*", output)[0]
    assert_loss_falls(output)
