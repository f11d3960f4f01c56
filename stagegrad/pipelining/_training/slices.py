"""A rank's slices of a spread output layer, and the model's own layer that they were cut from."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagegrad._partition.layers import Layers
from stagegrad._partition.skeleton import joined, own_tensors
from stagegrad._partition.spread.head import check_head, rows_of
from stagegrad._torch.tensors import version_of
from stagegrad.pipelining._runtime.forms import local_part
from stagegrad.pipelining._training.materializing import Inventory, materialize
from stagegrad.pipelining._training.slice_ties import Copy, SpreadTie
from stagegrad.pipelining._training.storage.names import plain
from stagegrad.pipelining._training.storage.rows import Place, add_part
from stagegrad.pipelining._training.storage.uncut import laid_out_as

_RanksOf = Callable[..., list[int]]  # that have a tensor of any of the given names


class _Piece(NamedTuple):
    """One slice of the output layer's weight or bias."""

    name: str  # in the model that was cut
    key: str  # "weight" or "bias"
    rows: slice
    rank: int
    place: Place
    tied: list[str]  # the whole tensor's names in other modules
    tied_on: list[int]  # the ranks that have it by those


def _pieces(model: nn.Module, layers: Layers, ranks_of: _RanksOf) -> Iterator[_Piece]:
    head, cut = layers.head, layers.tensors()
    assert head is not None
    for key, whole in model.get_submodule(head.path).named_parameters():
        tied = [name for name, one in cut.items() if one is whole]
        for child, one in zip(head.names, head.slices(), strict=True):
            name = f"{head.path}.{child}.{key}"
            place = Place(plain(f"{head.path}.{key}"), whole.shape, one.first_index, bool(tied))
            ranks = ranks_of(*tied)
            yield _Piece(name, key, one.rows, ranks_of(name)[0], place, tied, ranks)


class Slices:
    """`materialize` gives them their values, and `take` follows once the stages are wrapped.

    Attributes:
        places: Of the slices that the pipeline shows as parameters, by their names.
    """

    def __init__(self, model: nn.Module, layers: Layers, ranks_of: _RanksOf, rank: int) -> None:
        assert layers.head is not None
        self._path, self._layer, self._rank = layers.head.path, layers.head.stands_for, rank
        self._all = list(_pieces(model, layers, ranks_of))
        self._pieces = [piece for piece in self._all if piece.rank == rank]
        self._has_all = len(self._pieces) == len(self._all)
        self._own = {name for name in layers.tensors() if rank in ranks_of(name)}
        self.places: dict[str, Place] = {}
        self._tensors: dict[str, Tensor] = {}
        self._wholes: dict[str, Tensor] = {}  # that the rank has, by the output layer's names
        self._seen: dict[str, tuple[weakref.ref[Tensor], int, bool]] = {}  # of the model's own
        self._had_gradients: list[Tensor] = []

    def materialize(self, model: nn.Module, layers: Layers, device: torch.device) -> Inventory:
        """As the function. The slices are views of a whole tensor that stays, or else copies."""
        before, modules = dict(model.named_parameters(remove_duplicate=False)), layers.modules()
        # One on the meta device is initialised whole, so that its values are as without slices.
        keys = {piece.key for piece in self._pieces}
        keys = {key for key in keys if self._has_all or self._whole(key).is_meta}
        own = self._own | {f"{self._path}.{key}" for key in keys}
        inventory, spare = materialize(model, layers, own.__contains__, device), set[Tensor]()
        for piece in self._pieces:
            whole, stays = self._whole(piece.key), self._has_all or self._rank in piece.tied_on
            rows = rows_of(whole, piece.rows, None if stays else device)
            setattr(modules[piece.name.rpartition(".")[0]], piece.key, rows)
            spare.update(() if stays else [whole])
        for path, module in model.named_modules():
            for table, key in own_tensors(module):
                if table[key] in spare:
                    table[key] = before[joined(path, key)]
        return inventory

    def take(self, tensors: dict[str, Tensor]) -> list[SpreadTie]:
        """Return the slices' ties, and take out of the rank's tensors those that it has whole."""
        ties: dict[str, SpreadTie] = {}
        for piece in (piece for piece in self._all if piece.tied):
            name, whole = piece.tied[0], tensors.get(piece.tied[0])
            tie = ties.setdefault(name, SpreadTie(name, piece.tied_on[0], whole, []))
            tie.copies.append(Copy(piece.rows, piece.rank, tensors.get(piece.name)))
            if whole is not None:
                self._wholes[piece.place.name] = whole
        for piece in self._pieces:
            whole, self._tensors[piece.name] = self._whole(piece.key), tensors[piece.name]
            self._seen[piece.name] = weakref.ref(whole), version_of(whole), whole.requires_grad
            if self._rank in piece.tied_on:
                del tensors[piece.name]
                continue
            self.places[plain(piece.name)] = piece.place
            if self._has_all and _is_view(tensors[piece.name], whole):
                self._wholes[piece.place.name] = whole
        return list(ties.values())

    def as_one(self, state: dict[str, Any], prefix: str = "", keep_vars: bool = False) -> None:
        """Change a state dict so that it has the output layer's own names, and no slice's."""
        for key in [key for key in state if key.startswith(prefix)]:
            if (place := self.places.get(plain(key.removeprefix(prefix)))) is not None:
                add_part(state, self._key(prefix, place.name), place, state.pop(key))
        for name, whole in self._wholes.items():
            rows = state.get(key := self._key(prefix, name))
            if rows is None or all(_is_view(part, whole) for part in rows.parts.values()):
                state[key] = whole if keep_vars else whole.detach()

    def note_gradients(self, weights: Iterable[Tensor]) -> None:
        """Remember which of the rank's other weights a step has given a gradient."""
        own = set(self._tensors.values())
        self._had_gradients = [one for one in weights if one.grad is not None and one not in own]

    def check_gradients(self) -> None:
        """Refuse a step if a loop has zeroed the uncut model's gradients, and so missed these."""
        if not self._had_gradients or any(one.grad is not None for one in self._had_gradients):
            return
        for piece in self._pieces:
            own = self._tensors[piece.name]
            if not piece.tied and own.requires_grad and own.grad is not None:
                raise RuntimeError(
                    f"The slices of {piece.place.name} have kept their gradients, and the other "
                    "weights have not. They are not among the uncut model's parameters: give the "
                    "optimizer pipeline.parameters(), or freeze them."
                )

    def follow(self) -> None:
        """Follow what has been done to the model's own layer, or raise naming what cannot be."""
        if (layer := self._layer()) is None:
            return
        check_head(self._path, layer)
        for piece in self._pieces:
            own, whole = self._tensors[piece.name], self._whole(piece.key)
            before, version, was_trained = self._seen[piece.name]
            if whole.requires_grad != was_trained:
                own.requires_grad_(whole.requires_grad)
            is_written = before() is not whole or version != version_of(whole)
            if is_written and not piece.tied and not _are_equal(own, whole, piece.rows):
                raise RuntimeError(
                    f"The model's {piece.place.name} has been changed, and the pipeline has slices "
                    "of it that have not. Use pipeline.load_state_dict()."
                )
            self._seen[piece.name] = weakref.ref(whole), version_of(whole), whole.requires_grad

    def _whole(self, key: str) -> Tensor:
        whole: Tensor = getattr(self._layer(), key)
        return whole

    def _key(self, prefix: str, name: str) -> str:
        return f"{prefix}{self._path}.{name.rpartition('.')[2]}"


def _is_view(own: Tensor, whole: Tensor) -> bool:
    return local_part(own).untyped_storage() is whole.untyped_storage()


@torch.no_grad()
def _are_equal(own: Tensor, whole: Tensor, rows: slice) -> bool:
    if whole.is_meta or _is_view(own, whole):
        return True
    wanted = local_part(laid_out_as(own, whole[rows]))
    return torch.equal(local_part(own), wanted.to(own.device, own.dtype))
