"""Runs a test's body on several gloo ranks, and a pipeline on them.

The ranks are started once for each world size and reused. One that fails, dies or
runs out of time ends its test, and the next test gets fresh ones. Their schedules send
raw memory, as they would under NCCL.
"""

import atexit
import copy
import datetime
import functools
import importlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from stagegrad.pipelining import PipelineStage, build_stage

# Each takes seconds, which every rank would otherwise spend again.
_IMPORTED_ONCE = ["stagegrad.pipelining", "pytest", "transformers.modeling_utils", "peft"]
TIMEOUT = 300  # seconds for one test, on a loaded machine

# ---- Processes


class RankFailure(AssertionError):
    """A rank raised, died or did not answer."""


GLOO_TRANSPORT = pipelining.schedules._batch_p2p


def send_raw_memory(ops, *args, **kwargs):
    """Do as NCCL, which copies a tensor's memory whatever its strides, where gloo raises."""
    for op in ops:
        op.tensor = op.tensor.detach().as_strided((op.tensor.numel(),), (1,))
    return GLOO_TRANSPORT(ops, *args, **kwargs)


def _serve(rank, size, folder, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)  # a schedule that fails prints all of its actions
    pipelining.schedules._batch_p2p = send_raw_memory
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/rendezvous",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=TIMEOUT),
    )
    while True:
        try:
            module, name, arguments = connection.recv()
        except EOFError:
            return
        try:
            body = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            torch.compiler.reset()
            getattr(body, "__wrapped__", body)(**arguments)
        except BaseException:
            connection.send(traceback.format_exc())
        else:
            connection.send(None)


class Ranks:
    """Processes that form one process group."""

    def __init__(self, size, start_method="forkserver"):
        self.size = size
        self._start_method = start_method
        self.processes = []
        self._connections = []
        atexit.register(self.stop)

    def _start(self):
        context = multiprocessing.get_context(self._start_method)
        context.set_forkserver_preload(_IMPORTED_ONCE)
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, self._folder.name, theirs
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self._connections.append(ours)

    def run(self, body, arguments, timeout=TIMEOUT):
        """Call a module's top-level function on every rank."""
        try:
            if not self.processes:
                self._start()
            for connection in self._connections:
                connection.send((body.__module__, body.__name__, arguments))
            self._wait(time.monotonic() + timeout)
        except BaseException:
            self.stop()
            raise

    def _wait(self, deadline):
        busy = {connection: rank for rank, connection in enumerate(self._connections)}
        while busy:
            ready = multiprocessing.connection.wait(list(busy), deadline - time.monotonic())
            if not ready:
                raise RankFailure(f"ranks {sorted(busy.values())} did not finish in time")
            failures = []
            for connection in ready:
                rank = busy.pop(connection)
                try:
                    failure = connection.recv()
                except (EOFError, ConnectionError):
                    failure = "the process died"
                if failure is not None:
                    failures.append(f"rank {rank}: {failure}")
            if failures:
                raise RankFailure("\n".join(failures))

    def stop(self):
        """End the processes."""
        for process, connection in zip(self.processes, self._connections, strict=True):
            process.kill()
            process.join()
            connection.close()
        if self.processes:
            self._folder.cleanup()
        self.processes, self._connections = [], []


_shared = functools.cache(Ranks)


def on_ranks(size):
    """Make a test run on each of `size` ranks. Its parameters must be picklable."""

    def decorate(body):
        @pytest.mark.multiprocess
        @functools.wraps(body)
        def test(**arguments):
            _shared(size).run(body, arguments)

        return test

    return decorate


# ---- Pipelines

WIDTH, MICROBATCHES, ROWS = 8, 4, 2  # ROWS in each microbatch
SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "izb": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
    "dualpipev": pipelining.ScheduleDualPipeV,
}
SPLIT_SCHEDULES = ["izb", "zbv", "dualpipev"]
STAGEGRAD = {"backend": "stagegrad", "options": {"inner": "aot_eager"}}


@functools.cache
def grid(depth):
    """Return a mesh of pipelines that are `depth` ranks deep, side by side."""
    shape = depth, dist.get_world_size() // depth
    return init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp"))


def mlp():
    return nn.Sequential(
        nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
    )


class Traced(nn.Module):
    """Fails if the compiler skips it, as it does torch's own containers and past its limits."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        assert torch.compiler.is_compiling()
        return self.inner(x)


def compile_in_place(module, backend=STAGEGRAD):
    module = Traced(module)
    module.compile(**backend)
    return module


def batch(step, replica=0, *, lengths=(), rows=MICROBATCHES * ROWS):
    """Return the inputs and the targets of one replica's step."""
    generator = torch.Generator().manual_seed(100 * step + replica)
    return torch.randn(2, rows, *lengths, WIDTH, generator=generator).unbind()


def mse(output, target):
    return F.mse_loss(output.float(), target)


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Chain(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, x):
        for part in self.parts:
            x = part(x)
        return x


def stage_with(**options):
    return functools.partial(PipelineStage, **options)


class Pipeline:
    """This rank's share of a pipeline, and a plain copy of the whole model as its oracle.

    `build(index, count)` makes a stage's module, `wrap(module)` parallelizes or compiles
    it, and `stage(module, index, count, device, group=)` makes its stage.
    """

    def __init__(self, schedule, build=None, *, wrap=None, stage=PipelineStage, depth=2, loss=mse):
        self.mesh = grid(depth)
        self.loss = loss
        rank = self.mesh["pp"].get_local_rank()
        count = depth * (2 if schedule in SPLIT_SCHEDULES else 1)
        mine = range(rank, count, depth)
        if schedule in ("zbv", "dualpipev"):
            mine = [rank, count - 1 - rank]
        torch.manual_seed(0)
        self.plain = [build(index, count) if build else mlp() for index in range(count)]
        self.modules = copy.deepcopy({index: self.plain[index] for index in mine})  # ties stay
        group, cpu = self.mesh.get_group("pp"), torch.device("cpu")
        self.stages = [
            stage(wrap(module) if wrap else module, index, count, cpu, group=group)
            for index, module in self.modules.items()
        ]
        self._kind = SCHEDULES[schedule]
        self.build_schedule()

    def build_schedule(self, microbatches=MICROBATCHES, **options):
        self.microbatches = microbatches
        stages = self.stages if len(self.stages) > 1 else self.stages[0]
        self.schedule = self._kind(stages, microbatches, loss_fn=self.loss, **options)

    def use_order(self, order):
        """On one rank, run actions such as "F0 I0 W0", each on all the stages."""
        runtime, indices = pipelining.schedules, list(self.modules)
        actions = [
            runtime._Action.from_str(f"{index}{action}")
            for action in order.split()
            for index in (indices if action[0] == "F" else reversed(indices))
        ]
        self.schedule = runtime._PipelineScheduleRuntime(self.stages, MICROBATCHES, self.loss)
        self.schedule._prepare_schedule_with_comms({0: actions})

    def trace(self, example, **options):
        """Replace the stages by those that `pipeline()` cuts from the plain model."""
        names = (f"parts.{index}" for index in range(1, len(self.plain)))
        cuts = dict.fromkeys(names, pipelining.SplitPoint.BEGINNING)
        pipe = pipelining.pipeline(Chain(copy.deepcopy(self.plain)), (example,), split_spec=cuts)
        self.modules = {index: pipe.get_stage_module(index) for index in self.modules}
        group, cpu = self.mesh.get_group("pp"), torch.device("cpu")
        self.stages = [
            build_stage(module, index, pipe.info(), cpu, group, **options)
            for index, module in self.modules.items()
        ]
        self.build_schedule()

    def step(self, inputs, target, **kwargs):
        """Run the schedule, and return the losses if this rank has the last stage."""
        losses = []
        if any(stage.is_last for stage in self.stages):
            kwargs.update(target=target, losses=losses)
        self.schedule.step(*(as_tuple(inputs) if self.stages[0].is_first else ()), **kwargs)
        return losses

    def step_plain(self, inputs, target, **kwargs):
        """Add one replica's share of the gradients to the plain model's."""
        for rows in torch.arange(len(target)).tensor_split(self.microbatches):
            value = tuple(tensor[rows] for tensor in as_tuple(inputs))
            for module in self.plain:
                value = module(*as_tuple(value), **{k: v[rows] for k, v in kwargs.items()})
            (self.loss(value, target[rows]) / self.microbatches / self.mesh["dp"].size()).backward()

    def step_both(self, data, step, **kwargs):
        """Add a step's gradients to the pipeline's and to the plain model's."""
        replicas = self.mesh["dp"]
        self.step(*data(step, replicas.get_local_rank()), **kwargs)
        for replica in range(replicas.size()):
            self.step_plain(*data(step, replica), **kwargs)

    def assert_evaluates(self, x, target):
        with torch.no_grad():
            output = self.schedule.eval(*[x][: self.stages[0].is_first], target=target)
            if self.stages[-1].is_last:
                torch.testing.assert_close(output, nn.Sequential(*self.plain)(x))

    def assert_gradients(self, **tolerances):
        for index, module in self.modules.items():
            got = {name: whole(p.grad) for name, p in module.named_parameters()}
            want = [p.grad for p in self.plain[index].parameters()]
            torch.testing.assert_close(got, dict(zip(got, want, strict=True)), **tolerances)

    def zero_grad(self):
        for module in (*self.plain, *self.modules.values()):
            module.zero_grad()

    def assert_like_one_process(self, data=batch, steps=2, keywords=None, **tolerances):
        """Compare the gradients of several steps with the plain model's."""
        for step in range(steps):
            self.zero_grad()
            self.step_both(data, step, **keywords or {})
            self.assert_gradients(**tolerances)
