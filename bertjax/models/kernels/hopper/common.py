"""Shared kernel utilities: launching, a queue from global to shared memory, and register layouts."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from bertjax.core.types import Array
from bertjax.models.kernels.device import get_target_device

type Ref = Any
type Layout = Any

WARPS_PER_WARPGROUP = 4
CONSUMER_COUNT = 2  # Warpgroups that compute, in addition to the one producer that loads.
TILE_SIZE = 128
HALF_TILE = 64  # The rows of one tensor-core instruction, and the columns of one swizzled block.
WGMMA_LAYOUT = plgpu.Layout.WGMMA


def get_sm_count() -> int:
    """The target device's number of streaming multiprocessors (SMs), or an H100's if it is not a GPU."""
    return getattr(get_target_device(), "core_count", 132)


def build_kernel(body: Callable[..., None], name: str, outputs: Any, scratch: Any, **mesh: Any) -> Callable[..., Any]:
    # Layouts and barriers are explicit, which also lowers several times faster than inferring them.
    compiler_params = plgpu.CompilerParams(
        approx_math=True,
        reduction_scratch_bytes=0,
        unsafe_no_auto_barriers=True,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    return plgpu.kernel(
        body, out_type=outputs, scratch_types=scratch, compiler_params=compiler_params, kernel_name=name, **mesh
    )


def specialize_warpgroups(producer: Callable[[], None], consumer: Callable[[Array], None]) -> None:
    """Run `consumer(index)` on each compute warpgroup, and `producer()` on the last, which releases registers."""
    warpgroup = lax.axis_index("warpgroup")

    def enter_consumer() -> None:
        plgpu.set_max_registers(240, action="increase")
        consumer(warpgroup)
        plgpu.wait_smem_to_gmem(0)

    def enter_producer() -> None:
        plgpu.set_max_registers(24, action="decrease")
        producer()

    lax.cond(warpgroup < CONSUMER_COUNT, enter_consumer, enter_producer)


def allocate_smem(*shape: int, dtype: DTypeLike = jnp.bfloat16) -> Any:
    """Shared memory, tiled and swizzled for the tensor cores."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = min(128, shape[-1] * itemsize)  # In bytes.
    # These two never transform an array, so JAX leaves that method of their protocol unimplemented.
    transforms = plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def slice_block(index: Array | int, size: int) -> Any:
    return pl.ds(index * size, size)


class SmemQueue(NamedTuple):
    """A ring buffer that the producer fills and consumers read. Both sides index items from 0."""

    buffers: Sequence[Ref]  # The leading axis is the slot.
    filled: Ref  # One barrier per set and slot. A consumer must observe every phase of a barrier that it waits on.
    freed: Ref

    @staticmethod
    def allocate_buffers(
        slot_count: int,
        shapes: Sequence[tuple[int, int]],
        reader_count: int,
        barrier_set_count: int = 1,
        shared: bool = False,
        dtypes: Iterable[DTypeLike] = itertools.repeat(jnp.bfloat16),
    ) -> Any:
        """Alternating consumers each need a barrier set. A `shared` slot is freed by all blocks of a cluster."""
        freed = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",)) if shared else plgpu.Barrier
        return SmemQueue(
            [allocate_smem(slot_count, *shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=False)],
            plgpu.Barrier(num_arrivals=len(shapes), num_barriers=barrier_set_count * slot_count),
            freed(num_arrivals=reader_count, num_barriers=slot_count),
        )

    @property
    def slot_count(self) -> int:
        return self.buffers[0].shape[0]

    def enqueue_copy(
        self, item: Array, sources: Sequence[Ref], barrier_set: Array | int = 0, shared: int | None = None
    ) -> None:
        """The source at index `shared` is the same in all blocks of the cluster, and is multicast to them."""
        slot = lax.rem(item, self.slot_count)
        pl.when(item >= self.slot_count)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
        for index, (source, buffer) in enumerate(zip(sources, self.buffers, strict=True)):
            filled, axes = self.filled.at[barrier_set * self.slot_count + slot], "cluster" if index == shared else None
            plgpu.copy_gmem_to_smem(source, buffer.at[slot], filled, collective_axes=axes)

    def wait_for_item(self, item: Array, barrier_set: Array | int = 0) -> list[Ref]:
        slot = lax.rem(item, self.slot_count)
        plgpu.barrier_wait(self.filled.at[barrier_set * self.slot_count + slot])
        return [buffer.at[slot] for buffer in self.buffers]

    def release_slot(self, item: Array) -> None:
        plgpu.barrier_arrive(self.freed.at[lax.rem(item, self.slot_count)])

    def wait_until_drained(self, items: Array) -> None:
        """Keep the producer alive until all slots are released, so that no block signals one that has exited."""
        pl.loop(0, jnp.minimum(items, self.slot_count))(lambda slot: plgpu.barrier_wait(self.freed.at[slot]))


def matmul(a: Ref, b: Ref) -> Array:
    def run_wgmma(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(run_wgmma, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def transpose_ref(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def make_warp_row_layout(vector: int) -> Layout:
    """Each warp holds a row, and each lane `vector` adjacent columns in every 32 * `vector`."""
    tiling = plgpu.Tiling(((WARPS_PER_WARPGROUP, 32 * vector), (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def load_registers(ref: Ref, layout: Layout) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def fill_registers(shape: tuple[int, ...], value: float, layout: Layout) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def make_iota(size: int, layout: Layout) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout)


def broadcast_rows(x_R: Array, shape: tuple[int, ...], layout: Layout = WGMMA_LAYOUT) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x_R, shape, [0]), layout)


def broadcast_columns(x_C: Array, shape: tuple[int, ...], layout: Layout = WGMMA_LAYOUT) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x_C, shape, [1]), layout)


SUM_ROWS = 8
SUM_LAYOUT = make_warp_row_layout(2)


def sum_columns(tile: Ref) -> Array:
    """Partial column sums [SUM_ROWS, columns] of a tile in shared memory, without cross-lane communication."""
    chunks = (
        load_registers(tile.at[slice_block(index, SUM_ROWS)], SUM_LAYOUT) for index in range(tile.shape[0] // SUM_ROWS)
    )
    return functools.reduce(operator.add, (chunk.astype(jnp.float32) for chunk in chunks))
