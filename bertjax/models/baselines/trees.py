"""Gradient-boosted trees (Chen and Guestrin 2016) over a bag of words. XGBoost trains them; this module runs them.

Stored as arrays, they are saved, loaded and served like any other model. T indexes the trees, in round order, and N a
tree's internal nodes. Trees are complete: node n has the children 2n + 1 and 2n + 2.
"""

import flax.linen as nn
import jax.numpy as jnp

from bertjax.core.types import Features, Tokens
from bertjax.models.baselines.config import BoostedTreesConfig
from bertjax.models.baselines.mlp import BagOfWords


class BoostedTrees(nn.Module):
    config: BoostedTreesConfig

    @nn.compact
    def __call__(self, tokens: Tokens, *, train: bool = False) -> Features:
        """The pooled output is each class's margin. A token's features are its contribution to the bag."""
        config, zeros = self.config, nn.initializers.zeros
        tree_count, node_count = config.rounds * config.outputs, 2**config.depth - 1
        columns_TN = self.param("columns", zeros, (tree_count, node_count)).astype(jnp.int32)
        thresholds_TN = self.param("thresholds", zeros, (tree_count, node_count))
        absent_right_TN = self.param("absent_right", zeros, (tree_count, node_count)) > 0
        leaves_TN = self.param("leaves", zeros, (tree_count, node_count + 1))

        bags_BPV, token_weights_BPL = BagOfWords(config, name="bag")(tokens)
        row_count = len(bags_BPV)
        bags_BV, trees_T = bags_BPV.reshape(row_count, -1), jnp.arange(tree_count)
        nodes_BT = jnp.zeros((row_count, tree_count), jnp.int32)
        for _ in range(config.depth):
            values_BT = jnp.take_along_axis(bags_BV, columns_TN[trees_T, nodes_BT], axis=1, mode="clip")
            above_BT = values_BT >= thresholds_TN[trees_T, nodes_BT]
            nodes_BT = 2 * nodes_BT + 1 + jnp.where(values_BT == 0, absent_right_TN[trees_T, nodes_BT], above_BT)
        margins_B1C = leaves_TN[trees_T, nodes_BT - node_count].reshape(row_count, 1, config.rounds, -1).sum(axis=2)
        return Features(token_weights_BPL.mT, margins_B1C, (token_weights_BPL.mT,))
