"""`python -m stagegrad estimate`."""

import csv
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from support import each

from stagegrad.__main__ import main

TINY = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 4096,
}
LLAMA_3_8B = TINY | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
ONE_BLOCK = LLAMA_3_8B | {"num_hidden_layers": 1}
JOB = ["--ranks", "2", "--microbatches", "4", "--tokens", "512", "--tflops", "1"]


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(TINY))
    return path


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            status = main(["estimate", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def costs(settings, tokens, traffic=1.0, **levers):
    from transformers import AutoConfig

    from stagegrad.schedules._estimating.model import Rates, model_costs

    config = AutoConfig.for_model(**settings)
    return model_costs(config, (1, tokens), torch.bfloat16, Rates(1.0, traffic), **levers)


def test_llama_costs_what_its_shapes_say():
    model, tokens = costs(LLAMA_3_8B, 4096), 4096
    embedding, *blocks, head = model.layers
    assert model.parameters == 8_030_261_248 and len(set(blocks)) == 1 and len(blocks) == 32
    matmuls = 2 * tokens * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    scores = 2 * 4096 * tokens * (tokens + 1) // 2
    times = blocks[0].forward, blocks[0].input_pass, blocks[0].weight_pass
    assert times == (matmuls + 2 * scores, matmuls + 5 * scores, matmuls)
    assert head.weight_pass == head.input_pass == 2 * tokens * 4096 * 128256
    assert embedding.sent == blocks[0].sent == 2 * tokens * 4096
    assert sum(layer.parameters for layer in model.layers) == 2 * model.parameters


def test_a_checkpointed_llama_holds_far_more_for_w():
    block = costs(ONE_BLOCK, 4096, checkpoints=True).layers[1]
    norms = 2 * 2 * 4096  # their weights' gradients are made in B, and wait
    assert (block.held_after_forward, block.held_after_input) == (32 * 2**20, 544 * 2**20 + norms)


def test_each_grade_costs_what_it_does_again():
    tokens, width, inner = 4096, 4096, 14336
    block = costs(ONE_BLOCK, tokens, traffic=1 / 160, recompute=True).layers[1]
    cheap, matmuls, everything = block.alternatives
    added = [grade.input_pass - block.input_pass for grade in block.alternatives]
    # The last matmul's result is not needed again, so it is neither kept nor recomputed.
    products = 2 * tokens * width * (2 * width + 2 * 1024 + 2 * inner)
    assert added[1:] == [products, products + 2 * width * tokens * (tokens + 1)]
    # The activation and its product move 10 bytes for each inner unit. Two norms add to that.
    assert 10 * inner + 48 * width < added[0] / 160 / tokens < 10 * inner + 128 * width
    output, log_sums = 2 * tokens * width, 4 * tokens * 32
    assert everything.held_after_forward == output
    assert matmuls.held_after_forward == 2 * output + log_sums
    kept = 2 * tokens * (2 * width + 2 * 1024 + 2 * inner)
    assert cheap.held_after_forward == matmuls.held_after_forward + kept
    assert {grade.forward for grade in block.alternatives} == {block.forward}


def test_slices_share_the_heads_work_and_its_tied_weight():
    model = costs(TINY | {"num_hidden_layers": 1, "tie_word_embeddings": True}, 64, slices=4)
    head, slices = model.layers[-1], model.spread[2:]
    assert len(slices) == 4 and model.tied == model.spread[0].parameters == 2 * 4096 * 256
    assert sum(one.time for one in slices) == head.time
    assert sum(one.parameters for one in slices) == head.parameters


def test_experts_count_only_for_the_tokens_that_they_get():
    settings = TINY | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    extra = costs(settings, 64).layers[1].weight_pass - costs(TINY, 64).layers[1].weight_pass
    assert extra == 2 * 64 * 256 * (3 * 512 + 8)  # a second expert, and the router


def test_a_tied_weight_is_on_both_ends():
    model = costs({"model_type": "gpt2", "n_layer": 2}, 64)
    assert sum(layer.parameters for layer in model.layers) == 2 * (model.parameters + 50257 * 768)


def test_a_model_may_read_its_mask():
    assert len(costs({"model_type": "deepseek_v4", "num_hidden_layers": 2}, 64).layers) == 4


def test_report_and_files(run, config, tmp_path):
    files = ["--csv", tmp_path / "plan.csv", "--timeline", tmp_path / "plan.png"]
    status, out, err = run(config, *JOB, "--memory", "75MiB", *files)
    assert (status, err) == (0, "")
    assert out.startswith("These figures are modelled")
    rows = re.findall(r"^(\w+) +([\d.]+) ms +[\d.]+ +[\d.]+% +([\d.]+) MiB(.*)$", out, re.MULTILINE)
    assert [len(rows), rows[1][0], rows[-1][0], rows[-1][3]] == [8, "1F1B", "fitted", ""]
    assert "does not fit" in rows[0][3]
    for _, step, memory, remark in rows:
        assert bool(remark) == (float(memory) > 75)
        assert remark or float(step) >= float(rows[-1][1])
    assert "rank  stages  layers" in out and "--csv implies --no-recompute" in out
    with (tmp_path / "plan.csv").open() as file:
        assert [row[0] for row in csv.reader(file)] == ["0F0", "1F0"]
    assert (tmp_path / "plan.png").stat().st_size > 1000


def test_the_report_says_that_llama_4_runs_every_expert(run, config):
    settings = {"model_type": "llama4_text", "num_local_experts": 2, "num_hidden_layers": 1}
    config.write_text(json.dumps(TINY | settings))
    assert "every expert on every token" in run(config, *JOB)[1]


def test_json_has_the_figures_of_the_table(run, config):
    status, out, _ = run(config, *JOB, "--json")
    report, text = json.loads(out), run(config, *JOB)[1]
    times = {name: figures["time"] for name, figures in report["schedules"].items()}
    assert status == 0 and report["ideal"] <= times["fitted"] == min(times.values())
    for name, seconds in (times | {"ideal": report["ideal"]}).items():
        shown = re.search(rf"^{name} +([\d.]+) ms", text, re.MULTILINE)[1]
        assert float(shown) == pytest.approx(1e3 * seconds, rel=0.01)


def test_the_levers_change_the_fitted_row_alone(run, config):
    config.write_text(json.dumps(TINY | {"vocab_size": 32768, "tie_word_embeddings": True}))
    job = config, *JOB, "--bytes-per-parameter", 0, "--memory", "200MiB"
    out = run(*job, "--no-recompute")[1]
    assert re.search(r"With --spread-output the step would be about \d+% shorter", out)
    assert "tied to the head" in out and "that recompute" not in out
    spread = json.loads(run(*job[:-1], "70MiB", "--spread-output", "--json")[1])
    fitted, usual = (spread["schedules"][name] for name in ("fitted", "1F1B"))
    assert (spread["slices"], len(fitted["recompute"]), fitted["fits"]) == (2, 7, True)
    assert set(fitted["recompute"]) != {"none"} and usual["recompute"] == ["none"] * 6
    shown = re.search(r"^1F1B +([\d.]+) ms", out, re.MULTILINE)[1]
    assert float(shown) == pytest.approx(1e3 * usual["time"], rel=0.01)


def test_too_little_memory_names_an_amount_that_does(run, config):
    config.write_text(json.dumps(TINY | {"num_hidden_layers": 2}))
    status, _, err = run(config, *JOB, "--memory", "1MB")
    assert status == 1
    assert run(config, *JOB, "--memory", re.search(r"--memory (\S+),", err)[1])[0] == 0


@each("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_or_its_folder(config, encoding):
    from stagegrad.schedules._estimating.model import read_config

    want = read_config(str(config))
    config.write_text(json.dumps(TINY, indent=2), encoding, newline="\r\n")
    assert read_config(str(config.parent)) == want and want.hidden_size == 256


@each(
    "content,message",
    [
        ('{"model_type": "llama",}', "is not valid JSON"),
        ("[]", 'no "model_type"'),
        ('{"model_type": "homemade"}', "no model of type 'homemade'"),
        ('{"model_type": "vit"}', "not a causal language model"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000}', "more than 1,024 layers"),
        ('{"model_type": "llama", "vocab_size": -1}', "negative dimension"),
    ],
)
def test_bad_config(run, config, content, message):
    config.write_text(content)
    status, out, err = run(config, *JOB)
    assert (status, out) == (1, "") and message in err


@each(
    "options,message",
    [
        (["--ranks", "7"], "fewer layers (6) than ranks (7)"),
        (["--microbatches", "0"], "--microbatches: must be a whole number of at least 1"),
        (["--tflops", "nan"], "--tflops: must be a number"),
        (["--memory", "80"], "--memory: must have a unit"),
        (["--csv", "/no/such/folder/plan.csv"], "--csv: must be a file in a folder that exists"),
        (["--timeline", "plan.doc"], "--timeline: must end in .png"),
    ],
)
def test_bad_option(run, config, options, message):
    status, out, err = run(config, *JOB, *options)
    assert status and out == "" and message in err


def test_missing_file_or_library(run, config, monkeypatch):
    assert "there is no file or folder" in run(config.with_name("other.json"), *JOB)[2]
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in run(config, *JOB)[2]


@pytest.mark.multiprocess
def test_help_needs_no_torch_and_estimate_says_that_it_does(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('this torch is broken')")
    path = os.pathsep.join([str(tmp_path), *sys.path])

    def command(*arguments):
        line = [sys.executable, "-m", "stagegrad", *arguments]
        environment = os.environ | {"PYTHONPATH": path}
        return subprocess.run(line, env=environment, capture_output=True, text=True, timeout=300)

    assert "estimate" in command("--help").stdout
    assert "--microbatches N" in command("estimate", "--help").stdout
    failed = command("estimate", "config.json", *JOB)
    assert failed.stderr == "python -m stagegrad estimate: error: this torch is broken\n"
