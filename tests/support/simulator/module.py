"""`torch.sim`: the part of `torch.cuda`'s interface that torch and the tests use."""

import contextlib

import torch

_initialized = True
_ops = torch.ops.simulator

current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
set_device = torch.accelerator.set_device_index
synchronize = torch.accelerator.synchronize


def is_available():
    return True


is_initialized = is_available


def _lazy_init():
    """Until torch 2.11 has called this, it skips `synchronize`."""


def _is_in_bad_fork():
    return False


def device_count():
    return 4


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def _index_of(where):
    index = where if isinstance(where, int) else torch.device(where).index
    return current_device() if index is None else index


def device(where):
    return torch.accelerator.device_index(_index_of(where))


# ---- Streams and graphs


def Stream(device="sim", priority=0):
    return torch.Stream(f"sim:{_index_of(device)}")


def Event(enable_timing=False):
    return torch.Event("sim", enable_timing=enable_timing)


@contextlib.contextmanager
def stream(chosen):
    with device(chosen.device):
        previous = current_stream()
        torch.accelerator.set_stream(chosen)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous)


def _sleep(cycles):
    """Order is checked here, so no stream has to be behind for a missing wait to show."""


class CUDAGraph:
    def capture_begin(self, pool=None):
        _ops.begin_capture()

    def capture_end(self):
        self._number = _ops.end_capture()

    def replay(self):
        _ops.replay(self._number)


def graph_pool_handle():
    """All graphs share one pool."""


# ---- Random state

default_generators = [_ops.default_generator(index) for index in range(device_count())]


def _get_generator(where):
    return default_generators[_index_of(where)]


def get_rng_state(device="sim"):
    return _get_generator(device).get_state()


def set_rng_state(state, device="sim"):
    _get_generator(device).set_state(state)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)
