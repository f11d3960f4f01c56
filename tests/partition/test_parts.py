"""What a part shows a wrapper, what it costs, and how it follows the user's model."""

import gc
import weakref

import pytest
import torch
from support import each
from support.cuts import CPU, Cut, chained, parts_of, task_of
from support.language_models import language_model
from support.own_models import MODELS, WIDTH, Block, Net, in_turn, tokens
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.flop_counter import FlopCounterMode

from stagegrad._partition.layers import cut_model
from stagegrad.schedules import measure


def llama():
    return language_model("llama")


def text(length=5):
    return {"input_ids": tokens(length), "labels": tokens(length), "use_cache": False}


def test_a_part_has_only_its_own_modules_under_the_model_s_names():
    model = llama()
    middle = cut_model(model, task_of(**text()), CPU).part(range(2, 4)).module
    assert list(middle.model.layers) == list(model.model.layers[1:])
    assert middle.lm_head is middle.model.embed_tokens is None
    own = ("model.layers.1.", "model.layers.2.")
    assert list(middle.state_dict()) == [
        name for name in model.state_dict() if name.startswith(own)
    ]


@each("name", ["in_turn", "sequential"])
def test_a_plain_chain_runs_under_no_function_mode(name):
    cut, depths = Cut(MODELS[name], tokens()), []
    for module in cut.model.modules():
        if isinstance(module, nn.Linear | Net):
            module.register_forward_pre_hook(
                lambda *_: depths.append(torch._C._len_torch_function_stack())
            )
    sent = cut.step(tokens())
    assert set(depths) == {0}
    assert [len(one.tensors) for one in sent] == [1] * 4
    assert not cut.layers.varies
    assert name != "sequential" or {one.note for one in sent} == {""}


@each("name", ["shapes_from_values", "layer_drop"])
def test_shapes_that_depend_on_values_are_announced(name):
    assert Cut(MODELS[name], tokens()).layers.varies


@each("name", ["condition_with_dropout", "terms_kept_on_blocks", "terms_gathered_by_hooks"])
def test_nothing_is_computed_twice_and_nothing_waits_for_the_collector(name):
    cut, counts = Cut(MODELS[name], tokens()), []
    task = task_of(tokens(), finish=cut.finish)
    for run in (lambda: chained(cut.parts, task, False), lambda: cut.twin(tokens())):
        with FlopCounterMode(display=False) as counter:
            run()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]
    gc.disable()
    try:
        hidden = weakref.ref(chained(cut.parts, task)[1][0].tensors[0])
        chained(cut.parts, task)
        assert hidden() is None
    finally:
        gc.enable()


@each("name", ["in_turn", "terms_kept_on_blocks", "terms_gathered_by_hooks"])
def test_a_wrapper_may_replace_the_blocks_and_hook_them(name):
    cut = Cut(MODELS[name], tokens())
    for part in cut.parts[1:-1]:
        ((key, block),) = part.module.blocks.named_children()
        block.register_forward_pre_hook(lambda _, args: args[0] * 1)
        block.register_forward_hook(lambda *call: call[2] * 1)
        if name == "in_turn":
            part.module.blocks.add_module(key, checkpoint_wrapper(block))
        part.settle()
    cut.layers.settle()
    cut.step(tokens())


@pytest.mark.compiler
@each("name", ["in_turn", "sum_of_terms", "sequential"])
def test_a_compiled_stage_compiles_its_blocks_once(name):
    torch.compiler.reset()
    cut, graphs = Cut(MODELS[name], tokens(), cuts=[2]), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    cut.modules = [torch.compile(one.module, backend=backend, fullgraph=True) for one in cut.parts]
    cut.step(tokens())
    compiled = len(graphs)
    cut.step(tokens(seed=1))
    assert len(graphs) == compiled
    assert any("tanh" in graph.code for graph in graphs)


@pytest.mark.compiler
def test_compiled_blocks_run_eagerly_in_trials_and_compiled_in_steps():
    torch.compiler.reset()
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    def make():
        net = Net()
        net.blocks[0].compile(backend=backend)
        net.blocks[1] = torch.compile(net.blocks[1], backend=backend)
        return net

    cut = Cut(make, tokens())
    assert not runs
    chained(cut.parts, task_of(tokens()))
    assert len(runs) == 2
    cut.model.zero_grad()
    cut.step(tokens())


def test_a_meta_model_is_cut_tried_and_measured():
    with torch.device("meta"):
        model = MODELS["weights_read_outside"]()
    layers = cut_model(model, task := task_of(tokens()), CPU)
    assert layers.users_of("table.weight") == {0, 4}
    assert layers.users_of("blocks.2.down.bias") == {0, 3}
    assert layers.trial(task).isfinite()
    assert len(measure(**layers.for_measuring(task), progress=False)) == 5


def test_a_trial_gives_the_model_s_result_and_leaves_no_trace():
    net, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)), torch.randn(4, WIDTH)
    task, state = task_of(x, finish=lambda output, _: output), torch.get_rng_state()
    found = cut_model(net, task, CPU).trial(task)
    assert net[1].num_batches_tracked == 0
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(found, net(x))


def test_the_layers_are_measured_again_when_the_model_is_gone():
    model = llama().requires_grad_(False)
    layers = cut_model(model, task_of(**text()), CPU)
    part, other = layers.part(range(2, 3)), weakref.ref(model.lm_head.weight)
    layers.settle()
    del model
    gc.collect()
    assert other() is None
    part.module.requires_grad_()
    costs = measure(**layers.for_measuring(task_of(**text(9))), progress=False)
    assert [cost.weight_pass > 0 for cost in costs] == [False, False, True, False, False]
    assert costs[0].sent == 2 * 9 * 16 * 4


def test_a_block_is_not_charged_for_the_masks():
    def body(net, h):
        return in_turn(net, h, torch.ones(4096, WIDTH).mean(0))

    costs = []
    for net in Net(body), Net():
        task = task_of(tokens())
        costs.append(measure(**cut_model(net, task, CPU).for_measuring(task), progress=False))
    assert costs[0][1].transient == costs[1][1].transient < costs[0][0].transient


def test_settings_and_hooks_are_followed_and_a_new_block_is_refused():
    cut = Cut(lambda: Net(lambda net, h: in_turn(net, h) * getattr(net, "factor", 1)), tokens())
    for model in (cut.model, cut.twin):
        model.factor = 3
        model.register_forward_hook(lambda *call: call[2] + 1)
        model.blocks[1].register_forward_hook(lambda *call: -call[2])
    cut.step(tokens())
    cut.model.blocks[2] = Block()
    with pytest.raises(RuntimeError, match=r"blocks\.2 has been added, removed or replaced"):
        cut.layers.refresh()


def test_the_model_s_own_train_decides_the_modes():
    class Frozen(Net):
        def train(self, mode=True):
            super().train(mode).blocks[0].eval()
            return self

    layers = cut_model(Frozen(), task_of(tokens()), CPU)
    parts = parts_of(layers, [3])
    layers.settle()
    gc.collect()
    for part in parts:
        part.module.train()
    assert [block.training for block in parts[0].module.blocks] == [False, True]


def test_each_stage_enters_its_own_layers():
    entered, cut = [], Cut(MODELS["noise"], tokens(), cuts=[2])
    chained(cut.parts, task_of(tokens())._replace(enter=entered.append))
    assert entered == [0, 1, 2, 3, 4]


def test_groups_of_blocks_are_cut_between_their_blocks():
    def group(width):
        blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(3))
        return nn.Sequential(nn.LazyLinear(width), nn.Sequential(*blocks))

    net = Net(lambda net, h: in_turn(net, h))
    net.blocks = nn.ModuleList([group(16), group(WIDTH)])
    net(tokens())
    assert cut_model(net, task_of(tokens()), CPU).count == 8
