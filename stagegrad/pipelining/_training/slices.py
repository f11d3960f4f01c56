"""A rank's slices of a spread output layer, and the model's own layer that they were cut from."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagegrad._partition.skeleton import own_tensors
from stagegrad._partition.spread.head import Head, check_head, rows_of
from stagegrad._torch.tensors import version_of
from stagegrad.pipelining._runtime.forms import local_part
from stagegrad.pipelining._training.storage.names import plain
from stagegrad.pipelining._training.storage.rows import Place, add_part
from stagegrad.pipelining._training.storage.spread import laid_out_as


class Piece(NamedTuple):
    """One slice of the output layer's weight or bias."""

    name: str  # in the model that was cut
    key: str  # "weight" or "bias"
    rows: slice
    rank: int
    place: Place
    tied: list[str]  # the whole tensor's names in other modules


def pieces_of(
    model: nn.Module, head: Head, ranks_of: Callable[..., list[int]], names: Iterable[str]
) -> list[Piece]:
    """Return all the ranks'. `names` are those of the tensors in the model that was cut."""
    named, kept, found = dict(model.named_parameters(remove_duplicate=False)), set(names), []
    for key, whole in model.get_submodule(head.path).named_parameters():
        tied = [name for name, one in named.items() if one is whole and name in kept]
        for child, one in zip(head.names, head.slices(), strict=True):
            name = f"{head.path}.{child}.{key}"
            place = Place(plain(f"{head.path}.{key}"), whole.shape, one.first_index, bool(tied))
            found.append(Piece(name, key, one.rows, ranks_of(name)[0], place, tied))
    return found


class Slices:
    """Made before the model's tensors are put on the device, and completed by `cut` and `take`.

    Attributes:
        places: Of the slices that the pipeline shows as parameters, by their names.
    """

    def __init__(self, head: Head, pieces: list[Piece], rank: int) -> None:
        self._path, self._layer = head.path, head.stands_for
        self._pieces = [piece for piece in pieces if piece.rank == rank]
        self._has_all = len(self._pieces) == len(pieces)
        self.places: dict[str, Place] = {}
        self._tensors: dict[str, Tensor] = {}
        self._wholes: dict[str, Tensor] = {}  # that the rank has, by the output layer's names
        self._seen: dict[str, tuple[weakref.ref[Tensor], int, bool]] = {}
        self._had_gradients: list[Tensor] = []
        self._all = pieces

    def needs(self, whole: Tensor) -> bool:
        """Whether one of the model's tensors is to be on the device, for the sake of the slices."""
        is_cut = any(whole is self._whole(piece.key) for piece in self._pieces)
        return is_cut and (self._has_all or whole.is_meta)  # to be initialised as a whole

    def cut(self, head: Head, has: Callable[..., bool], device: torch.device) -> list[Tensor]:
        """Give the slices their values, and return the whole tensors that the rank does not keep.

        `has` tells whether the rank has a tensor of any of the given names.
        """
        spare = []
        for piece in self._pieces:
            whole, stays = self._whole(piece.key), self._has_all or has(*piece.tied)
            rows = rows_of(whole, piece.rows, None if stays else device)
            setattr(getattr(head, piece.name.split(".")[-2]), piece.key, rows)
            spare += [] if stays else [whole]
        return spare

    def take(self, tensors: dict[str, Tensor]) -> None:
        """Note the wrapped tensors, and take out the slices whose tied weight is among them."""
        for piece in self._all:
            if piece.tied and piece.tied[0] in tensors:
                self._wholes[piece.place.name] = tensors[piece.tied[0]]
        for piece in self._pieces:
            whole, own = self._whole(piece.key), tensors[piece.name]
            self._tensors[piece.name] = own
            self._seen[piece.name] = weakref.ref(whole), version_of(whole), whole.requires_grad
            if piece.tied and piece.place.name in self._wholes:
                del tensors[piece.name]
                continue
            self.places[plain(piece.name)] = piece.place
            if self._has_all and _is_view(own, whole):
                self._wholes[piece.place.name] = whole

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


def put_back(model: nn.Module, before: Mapping[str, Tensor], spare: list[Tensor]) -> None:
    """Give the model its meta tensors again, in place of those that were made only to be cut."""
    for path, module in model.named_modules():
        for table, key in own_tensors(module):
            if any(table[key] is one for one in spare):
                table[key] = before[f"{path}.{key}".lstrip(".")]


def _is_view(own: Tensor, whole: Tensor) -> bool:
    return local_part(own).untyped_storage() is whole.untyped_storage()


@torch.no_grad()
def _are_equal(own: Tensor, whole: Tensor, rows: slice) -> bool:
    if whole.is_meta or _is_view(own, whole):
        return True
    wanted = local_part(laid_out_as(own, whole[rows]))
    return torch.equal(local_part(own), wanted.to(own.device, own.dtype))
