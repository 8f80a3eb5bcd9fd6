"""Result types that behave as lists or arrays, render in a notebook, and save as an image or HTML page."""

from bertjax.inference.visualization.attention import AttentionWeights
from bertjax.inference.visualization.curves import Curves
from bertjax.inference.visualization.entities import Entities
from bertjax.inference.visualization.masks import FilledMasks

__all__ = ["AttentionWeights", "Curves", "Entities", "FilledMasks"]
