"""Data parallelism. The train state is replicated on every device or, with `train.sharding`, sharded."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bertjax.core.types import Array, Batch, Module, PyTree
from bertjax.models.kernels import get_compiler_options
from bertjax.training.config import TrainConfig
from bertjax.training.layerwise_decay import select_trainable_params
from bertjax.training.step import (
    DATA_AXIS,
    LossFunction,
    TrainState,
    compute_local_gradients,
    make_train_step,
    make_update_step,
)


class DeviceMesh:
    def __init__(self, devices: Iterable[jax.Device] | None = None) -> None:
        # Sorted by host, because `get_local_row_slice` assigns each host contiguous rows.
        sorted_devices = sorted(devices or jax.devices(), key=lambda device: device.process_index)
        self.jax_mesh = Mesh(np.array(sorted_devices), (DATA_AXIS,))
        self.device_count: int = self.jax_mesh.size
        self.first_device: jax.Device = self.jax_mesh.local_devices[0]
        self.replicated_sharding = NamedSharding(self.jax_mesh, PartitionSpec())
        self.batch_sharding = NamedSharding(self.jax_mesh, PartitionSpec(DATA_AXIS))

    def __str__(self) -> str:
        return f"{self.device_count} x {self.first_device.device_kind}"

    def get_local_row_slice(self, batch_size: int) -> slice:
        local_row_count = batch_size // jax.process_count()
        return slice(local_row_count * jax.process_index(), local_row_count * (jax.process_index() + 1))

    def shard_batch(self, host_batch: PyTree) -> PyTree:
        """Assemble the hosts' local rows into one global sharded batch."""
        return jax.make_array_from_process_local_data(self.batch_sharding, host_batch)

    def replicate_tree(self, tree: PyTree) -> PyTree:
        return self.put_tree(tree, self.make_abstract_tree(tree))

    def put_tree(self, tree: PyTree, abstract_tree: PyTree) -> PyTree:
        """Transfer `tree`, which every host has, to the devices with the shardings of `abstract_tree`."""

        def put_leaf(leaf: Array, abstract_leaf: jax.ShapeDtypeStruct) -> Array:
            if isinstance(leaf, jax.Array) or jax.process_count() == 1:
                return jax.device_put(leaf, abstract_leaf.sharding)
            # device_put would first gather every host's copy, to compare them.
            return jax.make_array_from_callback(leaf.shape, abstract_leaf.sharding, leaf.__getitem__)

        return jax.tree.map(put_leaf, tree, abstract_tree)

    def make_abstract_tree(self, tree: PyTree, *, shard: bool = False) -> PyTree:
        """The shapes, dtypes and shardings of `tree`. `shard` splits each matrix along its longest divisible axis."""

        def make_abstract_leaf(leaf: Array) -> jax.ShapeDtypeStruct:
            divisible_axes = [
                axis
                for axis, size in enumerate(leaf.shape)
                if shard and leaf.ndim > 1 and size % self.device_count == 0
            ]
            spec = (
                PartitionSpec(*[None] * max(divisible_axes, key=leaf.shape.__getitem__), DATA_AXIS)
                if divisible_axes
                else PartitionSpec()
            )
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(self.jax_mesh, spec))

        return jax.tree.map(make_abstract_leaf, tree)

    def jit_per_device(self, function: Callable, *, scalar_count: int = 0, donate: bool = False) -> jax.stages.Wrapped:
        """Run `function(state, batch, *scalars)` on each device's rows. Its result must be replicated."""
        replicated = PartitionSpec()
        return self._jit_with_options(
            self._shard_map(function, (replicated, PartitionSpec(DATA_AXIS), *[replicated] * scalar_count), replicated),
            donate,
        )

    def jit_train_step(
        self, model: Module, loss_function: LossFunction, config: TrainConfig, abstract_tree: TrainState
    ) -> jax.stages.Wrapped:
        """The jitted train step, for a state with the shardings of `abstract_tree`."""
        if config.sharding == "none":
            return self.jit_per_device(make_train_step(model, loss_function, config), scalar_count=2, donate=True)
        param_specs, gradient_specs = (
            _get_partition_specs(abstract_tree.params),
            _get_partition_specs(
                self.make_abstract_tree(select_trainable_params(abstract_tree.params, config), shard=True)
            ),
        )

        def all_gather_leaf(leaf: Array, spec: PartitionSpec) -> Array:
            return jax.lax.all_gather(leaf, DATA_AXIS, axis=len(spec) - 1, tiled=True) if spec else leaf

        def reduce_scatter_leaf(leaf: Array, spec: PartitionSpec) -> Array:
            if not spec:
                return jax.lax.psum(leaf, DATA_AXIS)
            return jax.lax.psum_scatter(leaf, DATA_AXIS, scatter_dimension=len(spec) - 1, tiled=True)

        def compute_gradients(params: PyTree, batch: Batch, key: Array) -> tuple[PyTree, PyTree]:
            grads, loss_terms = compute_local_gradients(
                model, loss_function, config, jax.tree.map(all_gather_leaf, params, param_specs), batch, key
            )
            return jax.tree.map(reduce_scatter_leaf, grads, gradient_specs), jax.lax.psum(loss_terms, DATA_AXIS)

        # XLA partitions the update, because LAMB's norms and Muon's matmuls span a matrix's shards.
        sharded_gradients = self._shard_map(
            compute_gradients,
            (param_specs, PartitionSpec(DATA_AXIS), PartitionSpec()),
            (gradient_specs, PartitionSpec()),
        )
        return self._jit_with_options(
            make_update_step(sharded_gradients, config),
            True,
            out_shardings=(get_shardings(abstract_tree), self.replicated_sharding),
        )

    def _shard_map(self, function: Callable, in_specs: PyTree, out_specs: PyTree) -> Callable:
        # check_vma is off because custom kernels do not declare how they vary over devices.
        return jax.shard_map(function, mesh=self.jax_mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _jit_with_options(self, function: Callable, donate: bool, **options: Any) -> jax.stages.Wrapped:
        options["compiler_options"] = get_compiler_options(self.first_device.platform)
        return jax.jit(function, donate_argnums=0 if donate else (), **options)


def get_shardings(abstract_tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding, abstract_tree)


def _get_partition_specs(abstract_tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding.spec, abstract_tree)
