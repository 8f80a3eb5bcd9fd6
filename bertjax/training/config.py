"""Training hyperparameters. The defaults are those of the BERT paper."""

from dataclasses import dataclass
from typing import Literal

from bertjax.core.config import require


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int = 1_000_000  # Total number of training steps (optimizer updates).
    epochs: float | None = None  # Number of passes over the training data. If set, it determines train.steps.
    # Upper limit on epochs, which shortens a recipe on a small corpus. Ignored if train.steps is overridden.
    max_epochs: float | None = None
    batch_size: int = 1024  # Global batch size: rows per step, summed over all devices.
    # Gradient accumulation: microbatches per step. None selects the smallest count that fits in memory.
    microbatches: int | None = None
    # State sharded across devices: "none" (replicated), "optimizer" (optimizer state) or "all" (parameters too).
    sharding: Literal["none", "optimizer", "all"] = "none"
    seed: int = 0  # Random seed for parameter initialization, data order, masking and dropout.

    # Optimizer. "muon" updates the weight matrices inside layers, and uses Adam for the other parameters.
    optimizer: Literal["adamw", "lamb", "muon", "adagrad", "sgd"] = "adamw"
    learning_rate: float = 1e-4  # Peak learning rate of the schedule.
    muon_scale: float = 1.0  # Learning-rate multiplier for the weight matrices that Muon updates.
    warmup: float = 0.01  # Fraction of the steps for linear learning-rate warmup from 0.
    decay: float = 1.0  # Final fraction of the steps over which the learning rate decays. It is constant before.
    # Learning-rate decay schedule. "inverse_sqrt" starts at the end of warmup and ignores train.decay.
    curve: Literal["linear", "cosine", "inverse_sqrt"] = "linear"
    final_rate: float = 0.0  # Minimum learning rate of the decay, as a fraction of train.learning_rate.
    beta1: float = 0.9  # Decay rate of the first moment in Adam and LAMB, and the momentum of SGD.
    beta2: float = 0.999  # Decay rate of the second moment in Adam and LAMB.
    epsilon: float = 1e-6  # Added to the denominator of Adam, LAMB and Adagrad for numerical stability.
    bias_correction: bool = False  # Apply Adam's bias correction, which the original BERT omits. LAMB always does.
    weight_decay: float = 0.01  # Decoupled weight decay. Biases and normalization parameters are excluded.
    clip_norm: float | None = 1.0  # Gradient clipping: maximum global gradient norm. None disables clipping.

    layer_decay: float = 1.0  # Layer-wise learning-rate decay: the multiplier per layer, from head to embeddings.
    unfreeze: float = 0.0  # Gradual unfreezing: fraction of the steps over which layers unfreeze, top layer first.
    frozen: bool = False  # Freeze the encoder and train only the head.

    select: str | None = None  # Validation metric that selects the best checkpoint. None uses the last step.
    patience: int | None = None  # Early stopping: number of evaluations without improvement in train.select.

    log_every: int = 10  # Steps between writes of training metrics to metrics.jsonl and TensorBoard.
    eval_every: int | None = None  # Steps between evaluations. None evaluates ten times per run.
    checkpoint_every: int | None = 10_000  # Steps between checkpoints. None disables step-based checkpoints.
    checkpoint_minutes: float | None = 15.0  # Minutes between checkpoints. None disables time-based checkpoints.
    keep_checkpoints: int = 3  # Number of latest checkpoints to retain, in addition to the best one.
    keep_every: int | None = None  # Save a permanent checkpoint at every multiple of this many steps.
    # Watchdog timeout: abort the job after this many minutes without a completed step. None disables it.
    stall_minutes: float | None = 30.0

    def __post_init__(self) -> None:
        for name in (
            *("steps", "epochs", "max_epochs", "batch_size", "microbatches", "epsilon", "clip_norm"),
            *("log_every", "eval_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"),
            *("keep_every", "patience", "layer_decay", "muon_scale", "stall_minutes"),
        ):
            value = getattr(self, name)
            require(value is None or value > 0, f"train.{name}={value} must be above 0.")
        for name in ("learning_rate", "weight_decay"):
            require(getattr(self, name) >= 0, f"train.{name}={getattr(self, name)} must be 0 or more.")
        for name in ("warmup", "decay", "unfreeze"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"train.{name}={value} must be from 0 to 1: it is a share of train.steps.")
        for name in ("beta1", "beta2"):
            require(0 <= getattr(self, name) < 1, f"train.{name}={getattr(self, name)} must be from 0 to below 1.")
        require(
            0 <= self.final_rate <= 1,
            f"train.final_rate={self.final_rate} must be from 0 to 1: it is a fraction of train.learning_rate.",
        )
        require(
            self.select or not self.patience,
            f"train.patience={self.patience} requires a validation metric for early stopping. Set train.select.",
        )
        require(0 <= self.seed < 2**32, f"train.seed={self.seed} must be from 0 to {2**32 - 1}.")
        require(self.steps < 2**31, f"train.steps={self.steps} must be below {2**31}.")
