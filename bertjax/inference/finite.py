"""Rejects the outputs of a model that diverged."""

import numpy as np

from bertjax.core.errors import DataError


def check_finite_outputs(outputs: np.ndarray) -> None:
    if not np.isfinite(outputs).all():
        raise DataError(
            "The model's outputs are not finite, so its training diverged. Use an earlier checkpoint, as RUN@STEP, "
            "or train again with a lower train.learning_rate."
        )
