"""`bertjax bench step`: times the pre-training step on a synthetic batch that is already on the devices."""

import time
from typing import Any, Literal

from bertjax.data.rows import make_synthetic_batch
from bertjax.models.heads import BertForPretraining
from bertjax.runs.experiment import Experiment
from bertjax.tasks.pretraining import compute_pretraining_losses
from bertjax.training.backend import initialize_backend
from bertjax.training.device_stats import compute_mfu, get_peak_memory_gb
from bertjax.training.schedule import TrainingPlan
from bertjax.training.sharding import DeviceMesh
from bertjax.training.trainer import Trainer, translate_oom_errors


class StepBenchmark:
    """The constructor compiles and `time_steps` measures, so benchmarks can compile in parallel and run serially."""

    def __init__(self, experiment: Experiment, lengths: Literal["full", "mixed"]) -> None:
        initialize_backend()
        self.experiment, self.mesh = experiment, DeviceMesh()
        experiment.validate_compatibility()
        TrainingPlan(experiment.train, (), self.mesh.device_count).validate_batch_size()
        batch_size, self.encoder = experiment.train.batch_size, experiment.model.build()
        batch = make_synthetic_batch(
            experiment.task.get_first_stage_config(), experiment.model.vocab_size, batch_size, 0, lengths=lengths
        )
        self.token_count = int((batch.inputs.sequences_BL > 0).sum())
        self.batch = self.mesh.shard_batch(batch)
        start_time = time.perf_counter()
        model = BertForPretraining(self.encoder)
        self.trainer = Trainer(model, compute_pretraining_losses, experiment.train, self.mesh, batch)
        with translate_oom_errors(experiment.train):
            self.trainer.start_compilation([self.batch])
            self.trainer.wait_for_compilation()
        self.compile_s = time.perf_counter() - start_time

    def time_steps(self, seconds: float) -> dict[str, Any]:
        model, task, trainer = self.experiment.model, self.experiment.task.get_first_stage_config(), self.trainer
        with translate_oom_errors(self.experiment.train):
            _, step_seconds = trainer.time_step(trainer.init_state(trainer.init_params(0)), self.batch, seconds)
        backend = self.encoder.backend
        flops = self.token_count * model.compute_flops_per_token(task.max_length, task.masking.rate)
        return {
            "tokens_per_s": self.token_count / step_seconds,
            "step_ms": 1e3 * step_seconds,
            "compile_s": self.compile_s,
            "peak_gb": get_peak_memory_gb(),
            "mfu": compute_mfu(flops / step_seconds, self.mesh.device_count),
            "tokens_per_step": self.token_count,
            "devices": self.mesh.device_count,
            "device": self.mesh.first_device.device_kind,
            "dtype": "mixed"
            if backend.use_bfloat16_matmul
            else "float8"
            if backend.float8
            else self.encoder.dtype.name,
            "kernels": backend.describe_kernels(),
        }
