"""A rank's weights under the uncut model's names: loading them, and saving them."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._training.local import LocalModel, weights_by_name
from stagegrad.pipelining._training.materializing import is_unset


class Weights(nn.Module):
    """The side of a `Pipeline` that is a module."""

    def __init__(self, model: nn.Module, local: LocalModel, peers: Peers) -> None:
        super().__init__()
        self._model, self._local, self._peers = weakref.ref(model), local, peers
        self.training = model.training
        self._is_trained = False  # whether a step has made gradients
        self._all_names = {name: [name] for name in model.state_dict(keep_vars=True)}
        self._all_names |= {name: names for names in weights_by_name(model) for name in names}
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[table] = vars(local.state)[table]

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Copy in this rank's part of a state dict, which may be the whole uncut model's.

        A tied weight needs only one of its names. The values are copied even with `assign`.
        """
        state = {name: value for name, value in state_dict.items() if name not in self._all_names}
        for name, own in self.state_dict().items():
            names = [one for one in (name, *self._all_names.get(name, ())) if one in state_dict]
            if names:
                state[name] = value = state_dict[names[0]]
                if isinstance(own, DTensor) and not isinstance(value, DTensor):
                    layout = own.device_mesh, own.placements
                    state[name] = distribute_tensor(value, *layout, src_data_rank=None)
        return super().load_state_dict(state, strict)

    def _check_loaded(self) -> None:
        """Refuse a step on weights that have no values. It must not communicate."""
        if unset := self._local.unset:
            state = self.state_dict()
            unset[:] = [name for name in unset if is_unset(state[name])]
            if unset:
                raise RuntimeError(
                    f"{unset[0]} was on the meta device, and has no value yet. Load a checkpoint "
                    "into the pipeline first."
                )
