"""A rank's weights under the uncut model's names: loading them, and saving them."""

import fnmatch
import os
import warnings
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._training.local import LocalModel
from stagegrad.pipelining._training.storage import adapters, checkpoints, pretrained_saving
from stagegrad.pipelining._training.storage.grid import Grid
from stagegrad.pipelining._training.storage.loads import Loads
from stagegrad.pipelining._training.storage.names import listed, plain, tensors_of
from stagegrad.pipelining._training.storage.optimizers import as_list
from stagegrad.pipelining._training.storage.pretrained_loading import PretrainedLoader, Unmatched
from stagegrad.pipelining._training.storage.rows import Place, part_at
from stagegrad.pipelining._training.storage.skeleton import Skeleton
from stagegrad.pipelining._training.storage.stale import StaleModules
from stagegrad.pipelining._training.storage.uncut import UncutState, laid_out_as

_Folder = str | os.PathLike[str]
_Optimizers = Optimizer | Sequence[Optimizer] | None


class Weights(nn.Module):
    """The side of a `Pipeline` that is a module.

    Loading from files and saving are collectives, of the data-parallel replicas too.
    """

    def __init__(self, model: nn.Module, local: LocalModel, peers: Peers) -> None:
        super().__init__()
        self._model, self._local, self._peers = weakref.ref(model), local, peers
        self.training = model.training
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[table] = vars(local.state)[table]
        self._keys, self._names = list(model.state_dict(keep_vars=True)), local.inventory.names
        self._skeleton = Skeleton.of(model)
        self._stale = StaleModules(model, local.state, peers.size > 1)
        self._has_stepped = False
        self._adapted: set[str] = set()
        self._places = {} if local.slices is None else local.slices.places
        # A slice goes by the names of its whole weight.
        self._own_names = self._names | {
            k: self._names[one.name] for k, one in self._places.items()
        }
        self._loads = Loads(local.state, local.inventory.made, self._own_names)
        self._loads.allow_new(self._names.keys() & adapters.new_names(model))
        self._loads.watch(self, model)
        if local.inventory.is_partly_loaded:
            self._loads.record(())

    def load_pretrained(self, name_or_folder: _Folder, **hub_options: Any) -> Unmatched:
        """Read this rank's part of a `transformers` checkpoint, with the library's own renaming.

        A PEFT model takes its base's checkpoint, and after that a saved adapter.

        Args:
            name_or_folder: A name on the Hub, or a folder.
            **hub_options: `revision`, `subfolder`, `token`, `cache_dir` and the like.

        Returns:
            The `missing_keys` and the `unexpected_keys` of the whole model.
        """
        state = self._uncut_state()
        with state.grid.together():
            loader = PretrainedLoader(self._transformers_model(), state, self._loads, self._adapted)
            unmatched = loader.load(name_or_folder, hub_options)
        self._stale.guard()
        own = (name for name in unmatched.missing_keys if name in state.own)
        loads = self._loads  # what is still waiting will stop the next step
        if missing := [
            name for name in own if not loads.is_waiting(name) and not loads.is_new(name)
        ]:
            warnings.warn(
                f"{name_or_folder} lacks {listed(missing)}, which keep their values.", stacklevel=2
            )
        return unmatched

    def save_pretrained(self, folder: _Folder) -> None:
        """Write what `from_pretrained` loads, or a PEFT model's adapters.

        No rank holds the whole model, and a save that is cut off leaves the earlier one whole.
        """
        state = self._state_to_save()
        with state.grid.together():
            skeleton, path = self._transformers_model(), Path(folder)
        pretrained_saving.save_pretrained(skeleton, state, path)

    def full_state_dict(self) -> dict[str, Any]:
        """Return a copy of the uncut model's state dict on rank 0's CPU, and elsewhere `{}`."""
        state = self._state_to_save()
        firsts = dict.fromkeys(names[0] for names in self._names.values())
        found = state.collect(((name, 0) for name in firsts), copy=True)
        return {key: found[self._names[plain(key)][0]] for key in self._keys} if found else {}

    def save_checkpoint(
        self, folder: _Folder, optimizer: _Optimizers = None, extra: Any = None
    ) -> None:
        """Save the weights, the optimizer's state, the random state and `extra`.

        It resumes on any number of ranks. A save that is cut off leaves the earlier one whole.

        Args:
            folder: On a file system that the ranks share.
            optimizer: One, or a list of them.
            extra: Anything that can be pickled, such as the step and a scheduler's state dict.
        """
        state = self._state_to_save()
        with state.grid.together():
            path, optimizers = Path(folder), as_list(optimizer)
        checkpoints.save_checkpoint(path, state, *self._weight_names(), optimizers, extra)

    def load_checkpoint(self, folder: _Folder, optimizer: _Optimizers = None) -> Any:
        """Load what `save_checkpoint` wrote, and return its `extra`.

        A checkpoint is unpickled, so load only one that you trust.
        """
        state = self._uncut_state()
        with state.grid.together():
            path, optimizers = Path(folder), as_list(optimizer)
        others, extra = checkpoints.load_checkpoint(path, state, *self._weight_names(), optimizers)
        if others:
            self.load_state_dict(others, strict=False)
        self._loads.record(state.own)
        self._stale.guard()
        return extra

    def mark_new(self, *names: str) -> None:
        """Let weights that a checkpoint lacks keep their initial values, as a new head should.

        Args:
            *names: Of modules or weights, in the uncut model. `*` stands for any text.
        """
        spellings = [(name, name) for name in self._names]
        if self._skeleton is not None:  # as they are without PEFT
            spellings += [
                (name, original.removeprefix(self._skeleton.prefix))
                for name, original in adapters.original_names(self._skeleton.root).items()
                if original and name in self._names
            ]
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"mark_new() takes names, one to an argument, and not {name!r}")
            pattern = f"{plain(name)}.*"
            found = [one for one, text in spellings if fnmatch.fnmatchcase(f"{text}.", pattern)]
            if not found:
                raise ValueError(f"The model has no module or weight named {name!r}.")
            self._loads.allow_new(found)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return this rank's part of the uncut model's state dict."""
        state = super().state_dict(*args, **kwargs)
        prefix, keep_vars = kwargs.get("prefix", ""), bool(kwargs.get("keep_vars"))
        if not keep_vars:
            for key in [key for key in state if key.startswith(prefix)]:
                state[key] = self._loads.give_out(key.removeprefix(prefix), state[key])
        if self._local.slices is not None:
            self._local.slices.as_one(state, prefix, keep_vars)
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Copy in this rank's part of a state dict, which may be the whole uncut model's.

        A tied weight needs only one of its names. The values are copied even with `assign`.
        """
        given = {plain(key): value for key, value in state_dict.items()}
        state = {key: value for key, value in state_dict.items() if plain(key) not in self._names}
        for key, own in super().state_dict(keep_vars=True).items():
            place = self._places.get(plain(key))
            if names := [name for name in self._own_names.get(plain(key), ()) if name in given]:
                name = plain(key) if place is None else place.name
                value = given[name if name in names else names[0]]
                state[key] = laid_out_as(
                    own, value if place is None else part_at(value, place, len(own))
                )
        return super().load_state_dict(state, strict)

    @property
    def _is_trained(self) -> bool:
        """Whether a step has made gradients. From then on the uncut model is out of date."""
        return self._has_stepped

    @_is_trained.setter
    def _is_trained(self, value: bool) -> None:
        self._has_stepped = value
        if value:
            self._stale.guard()

    def _check_loaded(self) -> bool:
        """Refuse weights that have no values, and return whether this rank has seen any load."""
        if self._local.slices is not None:
            self._local.slices.follow()
        self._loads.check()
        return self._loads.has_begun

    def _share_load(self) -> None:
        """Count a load that only some ranks have seen, since it had no weight for the others."""
        self._loads.record(())
        with self._peers.together():
            self._loads.check()

    def _uncut_state(self) -> UncutState:
        grid = Grid(self._peers, [self._local.state, *self._local.modules.values()])
        with grid.together():
            state = super().state_dict()
            if self._local.slices is not None:
                self._local.slices.as_one(state)
        return UncutState(grid, self._names, state)

    def _state_to_save(self) -> UncutState:
        state = self._uncut_state()
        with state.grid.together():
            self._check_loaded()
        self._local.ties.synchronize()
        return state

    def _weight_names(self) -> tuple[dict[Tensor, str], dict[Tensor, Place]]:
        """Return the name of each of this rank's tensors, and the place of each slice."""
        found, names = tensors_of(self), self._own_names
        places = {found[name]: place for name, place in self._places.items()}
        return {tensor: names[name][0] for name, tensor in found.items() if name in names}, places

    def _transformers_model(self) -> Skeleton:
        if self._skeleton is None:
            raise TypeError(
                "The model is not a transformers model. For others there are load_state_dict(), "
                "full_state_dict(), save_checkpoint() and load_checkpoint()."
            )
        if (model := self._model()) is not None:
            self._skeleton.follow(model)
        return self._skeleton
