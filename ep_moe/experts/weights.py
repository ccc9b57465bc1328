"""One rank's expert weights: as the kernels take them, and as the flat tensors that autograd takes."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe.experts.adapters import Adapter, LoraWeight, Projection
from ep_moe.formats import BLOCK_FP8, Block, Matrices, PackedWeight, packed
from ep_moe.kernels.types import Norm

GateUp = Projection | tuple[Projection, Projection]


class WeightTensors(NamedTuple):
    """Every tensor of `ExpertWeights`. For a packed weight, the first three are its codes."""

    w13: Tensor  # This is the gate, if the gate and the up projection are a pair.
    up: Tensor | None
    w2: Tensor
    b13: Tensor | None = None
    b2: Tensor | None = None
    lora_a13: Tensor | None = None
    lora_b13: Tensor | None = None
    lora_a2: Tensor | None = None
    lora_b2: Tensor | None = None
    scale_before: Tensor | None = None  # This and the next two are a `Norm`.
    scale_after: Tensor | None = None
    # The rest have no gradient, so they come last.
    eps: Tensor | None = None
    w13_scale: Tensor | None = None
    up_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    w13_extra: Tensor | None = None  # This is NVFP4's global scale, or int4's zero points.
    up_extra: Tensor | None = None
    w2_extra: Tensor | None = None
    w13_group_index: Tensor | None = None
    up_group_index: Tensor | None = None
    w2_group_index: Tensor | None = None


_NOT_PACKED = (None,) * (len(WeightTensors._fields) - WeightTensors._fields.index("w13_scale"))


class Needs(NamedTuple):
    """Which inputs of a call need a gradient: the tokens, the routing weights, and then the `WeightTensors`."""

    x: bool = False
    weights: bool = False
    w13: bool = False
    up: bool = False
    w2: bool = False
    b13: bool = False
    b2: bool = False
    lora_a13: bool = False
    lora_b13: bool = False
    lora_a2: bool = False
    lora_b2: bool = False
    scale_before: bool = False
    scale_after: bool = False

    @classmethod
    def of(cls, x: Tensor, weights: Tensor, experts: "ExpertWeights") -> "Needs":
        if not torch.is_grad_enabled():
            return cls()
        inputs = (x, weights, *experts.tensors())[: len(cls._fields)]
        return cls(*[tensor is not None and tensor.requires_grad for tensor in inputs])

    @property
    def rows(self) -> bool:
        """Whether the backward reads the experts' input."""
        return self.w13 or self.up or self.lora_a13


TRAINABLE = Needs._fields[2:]
# A norm's scales are rows of a weight that every rank has whole, so the host sums their gradients over the replicas.
OWNED_TRAINABLE = TRAINABLE[: TRAINABLE.index("scale_before")]


class ExpertWeights(NamedTuple):
    """They serve one call and are never cached, since hosts swap storage between calls."""

    w13: tuple[Matrices, ...]  # one [E, 2I, H], or gate and up [E, I, H]
    w2: Matrices  # The matrices are all tensors, or all packed in one format.
    b13: Tensor | None
    b2: Tensor | None
    lora13: Adapter | None = None
    lora2: Adapter | None = None
    norm: Norm | None = None

    @classmethod
    def of(
        cls,
        w13: GateUp,
        w2: Projection,
        b13: Tensor | None,
        b2: Tensor | None,
        dtype: torch.dtype,
        norm: Norm | None = None,
    ) -> "ExpertWeights":
        """From the checked arguments of `fused_experts`. Matrices and adapters are cast to `dtype`."""
        if b13 is not None:
            b13 = b13.contiguous()
        if b2 is not None:
            b2 = b2.contiguous()
        if isinstance(w13, Tensor) and isinstance(w2, Tensor) and w13.dtype == w2.dtype == dtype:
            return cls((w13,), w2, b13, b2, None, None, norm)
        ups = parts_of(w13)
        up_bases = tuple([_cast(base, dtype) for base in bases_of(ups)])
        (down_base,) = bases_of((w2,))
        adapters = Adapter.of(ups, dtype), Adapter.of((w2,), dtype)
        return cls(up_bases, _cast(down_base, dtype), b13, b2, *adapters, norm)

    @classmethod
    def from_tensors(cls, tensors: Sequence[Any], blocks: Sequence[int]) -> "ExpertWeights":
        """The inverse of `tensors` and `blocks`. The tensors at the end may be left out if they are None."""
        flat = WeightTensors(*tensors)
        w13: tuple[Matrices, ...] = (flat.w13,) if flat.up is None else (flat.w13, flat.up)
        down: Matrices = flat.w2
        if blocks:
            up_rows, up_columns, down_rows, down_columns = blocks
            up_block = up_rows, up_columns
            w13 = (_packed(up_block, flat.w13, flat.w13_scale, flat.w13_extra, flat.w13_group_index),)
            if flat.up is not None:
                w13 += (_packed(up_block, flat.up, flat.up_scale, flat.up_extra, flat.up_group_index),)
            down = _packed((down_rows, down_columns), flat.w2, flat.w2_scale, flat.w2_extra, flat.w2_group_index)
        lora13 = lora2 = None
        if flat.lora_a13 is not None and flat.lora_b13 is not None:
            lora13 = Adapter(flat.lora_a13, flat.lora_b13)
        if flat.lora_a2 is not None and flat.lora_b2 is not None:
            lora2 = Adapter(flat.lora_a2, flat.lora_b2)
        norm = None if flat.eps is None else Norm(flat.scale_before, flat.scale_after, flat.eps)
        return cls(w13, down, flat.b13, flat.b2, lora13, lora2, norm)

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.w2, Tensor)

    @property
    def has_lora(self) -> bool:
        return self.lora13 is not None or self.lora2 is not None

    @property
    def format_names(self) -> set[str]:
        """Empty unless the matrices are packed."""
        return {matrices.format.name for matrices in (*self.w13, self.w2) if isinstance(matrices, PackedWeight)}

    @property
    def is_block_fp8(self) -> bool:
        """Whether the fp8 tensor cores take the matrices as they are."""
        gate = self.w13[0]
        down = self.w2
        if isinstance(gate, Tensor) or isinstance(down, Tensor):
            return False
        return gate.format == down.format == BLOCK_FP8

    @property
    def blocks(self) -> tuple[int, ...]:
        """All that the `tensors` do not tell of packed matrices: the sides of the blocks of `w13`, and of `w2`."""
        gate = self.w13[0]
        down = self.w2
        if isinstance(gate, Tensor) or isinstance(down, Tensor):
            return ()
        return *gate.format.block, *down.format.block

    def tensors(self) -> WeightTensors:
        matrices = self.w13[0], self.w13[1] if len(self.w13) == 2 else None, self.w2
        adapters = *(self.lora13 or (None, None)), *(self.lora2 or (None, None))
        others = self.b13, self.b2, *adapters, *(self.norm or (None, None, None))
        if isinstance(self.w2, Tensor):
            return WeightTensors._make((*matrices, *others, *_NOT_PACKED))
        codes, scales, extras, group_indices = zip(*map(_packed_tensors, matrices), strict=True)
        return WeightTensors._make((*codes, *others, *scales, *extras, *group_indices))

    def present_tensors(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors() if tensor is not None]

    def trained_tensors(self, needs: Needs) -> list[Tensor]:
        trained = compress((None, None, *self.tensors()), needs)
        return [tensor for tensor in trained if tensor is not None]

    def with_tensors(self, replacements: Iterable[Tensor]) -> "ExpertWeights":
        """Weights of the same form, with one replacement for each of the `present_tensors`."""
        remaining = iter(replacements)
        tensors = [None if tensor is None else next(remaining) for tensor in self.tensors()]
        return self.from_tensors(tensors, self.blocks)


def _packed_tensors(weight: Matrices | None) -> tuple[Tensor | None, ...]:
    """Its codes, scales, extra tensor and group index, with None for those that it lacks."""
    tensors = weight.tensors if isinstance(weight, PackedWeight) else ()
    return *tensors, *[None] * (4 - len(tensors))


def _packed(block: Block, *tensors: Tensor | None) -> PackedWeight:
    return packed(block, *[tensor for tensor in tensors if tensor is not None])


def parts_of(w13: GateUp) -> tuple[Projection, ...]:
    """The one projection, or the gate and the up projection."""
    return tuple(w13) if isinstance(w13, (tuple, list)) else (w13,)


def bases_of(projections: Sequence[Projection]) -> list[Matrices]:
    """The matrices without their adapters."""
    bases: list[Matrices] = []
    for projection in projections:
        bases.extend(projection.parts if isinstance(projection, LoraWeight) else (projection,))
    return bases


def _cast(matrices: Matrices, dtype: torch.dtype) -> Matrices:
    return matrices if isinstance(matrices, PackedWeight) else matrices.to(dtype)


def gradient_buffer(w: Tensor) -> Tensor:
    """It has the weight's own orientation, so that autograd need not copy it."""
    experts, rows, columns = w.shape
    _, row_stride, column_stride = w.stride()
    if row_stride < column_stride:
        return w.new_empty(experts, columns, rows).mT
    return w.new_empty(experts, rows, columns)
