"""A matmul that passes each output tile, still in registers, to an epilogue that transforms and stores it.

Two consumers alternate tiles (ping-pong), so one runs its epilogue while the other uses the tensor cores.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from bertjax.core.types import Array
from bertjax.models.kernels.hopper import common
from bertjax.models.kernels.hopper.common import (
    CONSUMER_COUNT,
    HALF_TILE,
    TILE_SIZE,
    WGMMA_LAYOUT,
    Ref,
    SmemQueue,
    slice_block,
)

CLUSTER_SIZE = 2  # Blocks that process adjacent rows and share one multicast load of each weight tile.
CLUSTER_ROWS = CLUSTER_SIZE * TILE_SIZE
WIDE_TILE_SIZE = 192  # The widest tile that fits in registers. It reads less shared memory per FLOP.
QUEUE_BYTES = 160 * 1024
K_TILE_BYTES = 128  # Bytes along the contracted axis of either operand, per queue slot.
HALF_SLICES = (slice(0, HALF_TILE), slice(HALF_TILE, TILE_SIZE))


def supports_shape(row_count: int, depth: int, columns: int, itemsize: int = 2) -> bool:
    return row_count % CLUSTER_ROWS == 0 and depth * itemsize % K_TILE_BYTES == 0 and columns % TILE_SIZE == 0


class OutputTile:
    """128 output rows in `block_count` blocks of 64 columns, and the shared-memory buffers that stage the stores."""

    def __init__(
        self,
        compute_matmul: Callable[[], Array],
        row: Array,
        column: Array,
        block_count: int,
        stages: list[Ref],
        load_barrier: Ref,
    ) -> None:
        self.compute_matmul, self.row, self.column, self.block_count = compute_matmul, row, column, block_count
        self.stages = {stage.dtype: stage for stage in stages}  # Two blocks for each output dtype.
        self.load_barrier = load_barrier  # A barrier for copies into both blocks of a stage.
        self._quarters = itertools.cycle(
            [(column_block, row_block) for column_block in range(2) for row_block in range(2)]
        )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def get_subtile(self, values: Array, row_block: int, column_block: int, bias: Ref | None = None) -> Array:
        """A [64, 64] subtile of the `values` that `compute_matmul` returned, plus its bias."""
        subtile = values[HALF_SLICES[row_block], column_block * HALF_TILE : (column_block + 1) * HALF_TILE]
        if bias is None:
            return subtile
        bias_C = common.load_registers(
            bias.at[slice_block(self.column * self.block_count + column_block, HALF_TILE)], WGMMA_LAYOUT.reduce(0)
        )
        return subtile + common.broadcast_columns(bias_C, subtile.shape)

    def store_subtiles(self, row_block: int, *results: tuple[Array, Ref, Array]) -> None:
        """Store each (values [64, 64], output, column block) in half `row_block` of the tile's rows."""
        # The staging buffer's quarters are used round-robin, so that writes overlap with outgoing copies.
        plgpu.wait_smem_to_gmem(4 - len(results), wait_read_only=True)
        stages = (self.stages[output.dtype] for _, output, _ in results)
        buffers = [
            stage.at[i, slice_block(j, HALF_TILE)] for stage, (i, j) in zip(stages, self._quarters, strict=False)
        ]
        for buffer, (values, _, _) in zip(buffers, results, strict=True):
            buffer[...] = values.astype(buffer.dtype)
        plgpu.commit_smem()
        for buffer, (_, output, column_block) in zip(buffers, results, strict=True):
            plgpu.copy_smem_to_gmem(
                buffer,
                output.at[slice_block(2 * self.row + row_block, HALF_TILE), slice_block(column_block, HALF_TILE)],
            )


def matmul_with_epilogue(
    epilogue: Callable[[OutputTile, Any, Any], None],
    name: str,
    x_ND: Array,
    weights: Array,
    epilogue_inputs: Any,
    outputs: Any,
    *,
    transpose_weights: bool = False,
    allow_wide_tiles: bool = False,
) -> Any:
    """Call `epilogue(tile, epilogue_inputs, outputs)` for each tile of `x_ND @ weights` (`weights.T` if transposed).

    Tiles have two column blocks, or three with `allow_wide_tiles` if that divides the column count. FP8 operands
    require `transpose_weights`, and outputs may then also have the dtype of `x_ND`.
    """
    output_size = weights.shape[0 if transpose_weights else 1]
    tile_width = WIDE_TILE_SIZE if allow_wide_tiles and output_size % WIDE_TILE_SIZE == 0 else TILE_SIZE
    k_tile_size = K_TILE_BYTES // x_ND.dtype.itemsize
    k_steps, row_tiles, column_tiles = (
        x_ND.shape[1] // k_tile_size,
        len(x_ND) // CLUSTER_ROWS,
        output_size // tile_width,
    )
    tile_count = row_tiles * column_tiles
    cluster_count = min(tile_count, common.get_sm_count() // CLUSTER_SIZE)

    def matmul_kernel(inputs: Any, outputs: Any, queue: SmemQueue, stages: list[Ref], barriers: Ref) -> None:
        x, weights, extra_inputs = inputs
        cluster, rank = lax.axis_index("clusters"), lax.axis_index("cluster")
        iterations = lax.div(tile_count - cluster + cluster_count - 1, cluster_count)

        def locate_tile(iteration: Array) -> tuple[Array, Array]:
            tile_index = iteration * cluster_count + cluster
            # The larger operand is read once, while the smaller stays in the cache.
            if output_size > len(x_ND):
                return lax.rem(tile_index, row_tiles) * CLUSTER_SIZE + rank, lax.div(tile_index, row_tiles)
            return lax.div(tile_index, column_tiles) * CLUSTER_SIZE + rank, lax.rem(tile_index, column_tiles)

        def run_producer() -> None:
            @pl.loop(0, iterations)
            def _(iteration: Array) -> None:
                row_block, column_block = map(slice_block, locate_tile(iteration), (TILE_SIZE, tile_width))

                @pl.loop(0, k_steps)
                def _(step: Array) -> None:
                    k_slice = slice_block(step, k_tile_size)
                    sources = (
                        x.at[row_block, k_slice],
                        weights.at[column_block, k_slice] if transpose_weights else weights.at[k_slice, column_block],
                    )
                    queue.enqueue_copy(
                        iteration * k_steps + step, sources, lax.rem(iteration, CONSUMER_COUNT), shared=1
                    )

            queue.wait_until_drained(iterations * k_steps)

        def run_consumer(consumer: Array) -> None:
            @pl.loop(consumer, iterations, step=CONSUMER_COUNT)
            def _(iteration: Array) -> None:
                def accumulate_tile(accumulator: Ref) -> Array:
                    @pl.loop(0, k_steps)
                    def _(step: Array) -> None:
                        a, b = queue.wait_for_item(iteration * k_steps + step, consumer)
                        plgpu.wgmma(accumulator, a, common.transpose_ref(b) if transpose_weights else b)
                        plgpu.wgmma_wait(1)
                        pl.when(step > 0)(lambda: queue.release_slot(iteration * k_steps + step - 1))

                    tile = accumulator[...]
                    queue.release_slot(iteration * k_steps + k_steps - 1)
                    return tile

                compute_matmul = partial(
                    pl.run_scoped, accumulate_tile, plgpu.ACC((TILE_SIZE, tile_width), jnp.float32)
                )
                local_stages = [stage.at[consumer] for stage in stages]
                epilogue(
                    OutputTile(
                        compute_matmul,
                        *locate_tile(iteration),
                        tile_width // HALF_TILE,
                        local_stages,
                        barriers.at[consumer],
                    ),
                    extra_inputs,
                    outputs,
                )

        common.specialize_warpgroups(run_producer, run_consumer)

    shapes, dtypes = (
        [(TILE_SIZE, k_tile_size), (tile_width, k_tile_size) if transpose_weights else (k_tile_size, tile_width)],
        (x_ND.dtype, weights.dtype),
    )
    output_dtypes = list(dict.fromkeys([jnp.dtype(jnp.bfloat16), x_ND.dtype]))
    # An FP8 staging buffer reduces the shared memory available to the queue.
    queue_bytes = QUEUE_BYTES - (len(output_dtypes) - 1) * CONSUMER_COUNT * 2 * TILE_SIZE * HALF_TILE
    slot_count = queue_bytes // (K_TILE_BYTES * (TILE_SIZE + tile_width))
    scratch = (
        SmemQueue.allocate_buffers(
            slot_count, shapes, reader_count=1, barrier_set_count=CONSUMER_COUNT, shared=True, dtypes=dtypes
        ),
        [common.allocate_smem(CONSUMER_COUNT, 2, TILE_SIZE, HALF_TILE, dtype=dtype) for dtype in output_dtypes],
        plgpu.Barrier(num_arrivals=2, num_barriers=CONSUMER_COUNT),
    )
    mesh = {
        "grid": (cluster_count,),
        "grid_names": ("clusters",),
        "cluster": (CLUSTER_SIZE,),
        "cluster_names": ("cluster",),
    }
    kernel = common.build_kernel(
        matmul_kernel, name, (outputs,), scratch, num_threads=CONSUMER_COUNT + 1, thread_name="warpgroup", **mesh
    )
    return kernel((x_ND, weights, epilogue_inputs))[0]
