"""The form of a tensor that passes between stages, and its layout on the way.

Note [What is sent is raw memory]

NCCL copies a tensor's memory whatever its strides, and gloo fills a buffer that is too large
without a word. So a transposed gradient that lands in a contiguous buffer is scrambled, and a
short sequence ends in the previous step's values. Each message is therefore a contiguous
tensor, with its dimensions in an order that both ends know, and its sender checks its size.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from stagegrad.pipelining._stage.stage import Stage

Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = tuple[int, ...] | None  # dimensions, outermost first; None is contiguous
MeshName: TypeAlias = tuple[tuple[str, ...], Shape]  # the names and the sizes of its dimensions
Meshes: TypeAlias = Callable[[MeshName], DeviceMesh]  # finds this rank's counterpart of a mesh


class Form(NamedTuple):
    """What both ends know of a tensor. For a DTensor, `shape` is that of the local part."""

    shape: Shape
    dtype: torch.dtype
    order: Order  # in the module
    sent_order: Order
    global_shape: Shape = ()
    placements: tuple[Any, ...] = ()
    mesh: MeshName | None = None
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        """Return a tensor's form, in which it is sent without a copy if it is dense."""
        if tensor.is_nested:
            raise TypeError(
                "A nested tensor cannot pass between stages. Pad it, or pass its parts."
            )
        part = local_part(tensor)
        order = order_of(part.shape, part.stride()) if part.layout == torch.strided else None
        form = cls(tuple(part.shape), part.dtype, order, order, requires_grad=tensor.requires_grad)
        if not isinstance(tensor, DTensor):
            return form
        if any(type(one) not in (Shard, Replicate, Partial) for one in tensor.placements):
            raise TypeError(
                f"A DTensor that is placed {tensor.placements} cannot pass between stages. "
                "Redistribute it to Shard, Replicate or Partial first."
            )
        return form._replace(
            global_shape=tuple(tensor.shape),
            placements=tuple(tensor.placements),
            mesh=mesh_name(tensor.device_mesh),
        )

    def as_json(self) -> list[Any]:
        """Return the form in JSON's types."""
        places = [getattr(one, "dim", getattr(one, "reduce_op", None)) for one in self.placements]
        return list(self._replace(dtype=str(self.dtype), placements=places))  # type: ignore[arg-type]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Form":
        """Read what `as_json` gave."""
        form: Any = cls(*map(_as_tuples, fields))
        places = tuple(
            Shard(one) if isinstance(one, int) else Partial(one) if one else Replicate()
            for one in form.placements
        )
        return cls(*form._replace(dtype=getattr(torch, form.dtype[6:]), placements=places))

    def describes(self, tensor: Tensor) -> bool:
        """Whether a tensor can be sent in this form."""
        return (
            (tensor.dtype, tensor.requires_grad) == (self.dtype, self.requires_grad)
            and sizes_of(tensor) == self.sizes
            and getattr(tensor, "placements", ()) == self.placements
        )

    def of_gradient(self) -> "Form | None":
        """Return the form of this tensor's gradient, if it gets one."""
        if not self.requires_grad:
            return None
        places = tuple(Replicate() if one.is_partial() else one for one in self.placements)
        return self._replace(placements=places, requires_grad=False)

    @property
    def sizes(self) -> Shape:
        """The numbers that may change under `dynamic_shapes`."""
        return self.shape + self.global_shape

    def resized(self, sizes: Sequence[int]) -> "Form":
        """Return this form with other `sizes`."""
        if sizes == self.sizes:
            return self
        dimensions = len(self.shape)
        return self._replace(
            shape=tuple(sizes[:dimensions]), global_shape=tuple(sizes[dimensions:])
        )

    def buffer(self, device: torch.device) -> Tensor:
        """Return a tensor to receive into."""
        if self.sent_order is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_permuted(self.shape, self.sent_order, dtype=self.dtype, device=device)

    def in_sent_order(self, tensor: Tensor) -> Tensor:
        """Return a view whose dimensions are as they are sent. That of a `buffer` is contiguous."""
        return tensor if self.sent_order is None else tensor.permute(self.sent_order)

    def message(self, tensor: Tensor) -> Tensor:
        """Return what the transport is given for a tensor. For a `buffer`, that is a view."""
        if tensor.requires_grad:
            tensor = tensor.detach()
        if isinstance(tensor, DTensor):
            tensor = tensor.to_local()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        tensor = self.in_sent_order(tensor)
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        return tensor.contiguous()

    def placed(self, tensor: Any) -> Any:
        """Give a DTensor the placements that its receiver will assume."""
        if not self.placements or getattr(tensor, "placements", None) in (None, self.placements):
            return tensor
        return tensor.redistribute(placements=self.placements)

    def tensor_of(self, buffer: Tensor, meshes: Meshes) -> Tensor:
        """Return the tensor that has arrived in a `buffer`."""
        if self.mesh is not None:
            shape, strides = (
                torch.Size(self.global_shape),
                strides_for(self.global_shape, self.order),
            )
            layout = meshes(self.mesh), self.placements
            buffer = DTensor.from_local(buffer, *layout, shape=shape, stride=strides)
        return buffer.requires_grad_() if self.requires_grad else buffer

    def for_module(self, received: Tensor) -> Tensor:
        """Give a tensor that has arrived the layout that was declared for it."""
        if self.order is None or self.order == self.sent_order:
            return received
        return self._replace(sent_order=self.order).buffer(received.device).copy_(received)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def mesh_name(mesh: DeviceMesh) -> MeshName:
    """Return what a mesh has in common with its counterparts on the pipeline's other ranks."""
    return tuple(mesh.mesh_dim_names or ()), tuple(mesh.shape)


def find_mesh(name: MeshName, stages: Iterable[Stage]) -> DeviceMesh:
    """Return the mesh of this name that one of the stages' weights is on, or a part of one."""
    weights = (weight for stage in stages for weight in stage.module.parameters())
    for mesh in {weight.device_mesh for weight in weights if isinstance(weight, DTensor)}:
        is_wider = name[0] and set(name[0]) < set(mesh.mesh_dim_names or ())
        if mesh_name(found := mesh[name[0]] if is_wider else mesh) == name:
            return found
    raise RuntimeError(
        f"A DTensor on a mesh {name[0]} of shape {name[1]} has arrived, and no weight of this rank "
        "is on such a mesh. Let the stage before return its local part, or the full tensor."
    )


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or else the tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sizes_of(tensor: Tensor) -> Shape:
    """Return what `Form.sizes` would be for this tensor."""
    if isinstance(tensor, DTensor):
        return (*tensor.to_local().shape, *tensor.shape)
    return tuple(tensor.shape)


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """Return the order of a dense layout's dimensions. Gaps and overlaps are not kept."""
    order = tuple(sorted(range(len(shape)), key=lambda dimension: -strides[dimension]))

    def is_laid_out(candidate: Order) -> bool:
        triples = zip(shape, strides, strides_for(shape, candidate), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in triples)

    return order if is_laid_out(order) and not is_laid_out(None) else None


def strides_for(shape: Sequence[int], order: Order) -> Shape:
    """Return the strides of a dense tensor."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order or range(len(shape))):
        strides[dimension] = step
        step *= max(shape[dimension], 1)
    return tuple(strides)
