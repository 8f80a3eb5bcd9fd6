"""A run's training losses and evaluation metrics by step."""

from typing import Any

from bertjax.core.errors import DataError
from bertjax.core.files import PathLike
from bertjax.inference.visualization.base import Visualization, to_data_url


class Curves(Visualization, list[dict[str, Any]]):
    """The lines of a run's `metrics.jsonl`, as a list of dicts that `pandas.DataFrame` takes."""

    def __init__(self, run_folder: PathLike) -> None:
        from bertjax.runs.run_directory import RunDirectory
        from bertjax.training.metrics_writer import read_metrics

        run = run_folder if isinstance(run_folder, RunDirectory) else RunDirectory(run_folder)
        if not run.is_run:
            raise DataError(f"{run.path} is not a run directory. Give the --workdir of a run.")
        super().__init__(read_metrics(run.path))

    def _repr_html_(self) -> str:
        if not self:
            return "<p>The run has logged no step yet.</p>"
        return f'<img alt="Losses and scores by step" style="max-width:100%" src="{to_data_url(self._render_image())}">'

    def _draw_figure(self, figure: Any) -> None:
        from bertjax.training.plots import draw_curves

        draw_curves(figure, self)
