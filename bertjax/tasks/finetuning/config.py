"""The config of a fine-tuning task."""

from dataclasses import dataclass

from bertjax.core.config import require
from bertjax.core.types import Module
from bertjax.models.config import EncoderConfig, HeadConfig
from bertjax.tasks.config import TaskConfig


@dataclass(frozen=True, kw_only=True)
class LabeledTaskConfig(TaskConfig):
    kind = "labelled"

    name: str = "classify"  # Name of the fine-tuning task, such as classify, sst2, ner or squad.
    max_length: int = 128  # Maximum sequence length in tokens, including special tokens.
    head: HeadConfig = HeadConfig()  # Config of the task head. Its task type and labels are inferred from the data.

    def validate_model(self, model: EncoderConfig) -> None:
        require(
            model.causal or not self.head.lm_weight, "task.head.lm_weight needs a left-to-right model, such as GPT."
        )
        require(
            self.max_length <= (model.longest or self.max_length),
            f"task.max_length={self.max_length} is more than the model's {model.longest} positions. "
            f"Try --set task.max_length={model.longest}.",
        )

    def build_module(self, encoder: Module) -> Module:
        from bertjax.models.task_head import EncoderWithTaskHead

        return EncoderWithTaskHead(encoder, self.head)
