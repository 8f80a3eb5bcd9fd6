"""Pre-train BERT from raw text with JAX. Importing this package defines no flags and initializes no device."""

import importlib
from typing import Any

__version__ = "0.2.0"

_LAZY_EXPORTS = {
    "pretrain": "bertjax.commands.pretrain",
    "vocab": "bertjax.commands.vocab",
    "prepare": "bertjax.commands.prepare",
    "inspect": "bertjax.commands.inspect",
    "finetune": "bertjax.commands.finetune",
    "suite": "bertjax.commands.suite",
    "predict": "bertjax.commands.predict",
    "launch": "bertjax.commands.launch",
    "evaluate": "bertjax.commands.evaluate",
    "study": "bertjax.commands.study",
    "Study": "bertjax.runs.study",
    "export": "bertjax.commands.export",
    "bench": "bertjax.commands.bench",
    "load": "bertjax.inference.model",
    "Experiment": "bertjax.runs.experiment",
    "Curves": "bertjax.inference.visualization",
    "write_demo_corpus": "bertjax.data.demo_corpus",
    "BertjaxError": "bertjax.core.errors",
}
__all__ = [*_LAZY_EXPORTS, "recipes"]


def __getattr__(name: str) -> Any:
    if name == "recipes":
        return importlib.import_module("bertjax.recipes")
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
