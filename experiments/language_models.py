"""The studies of docs/language_models.md. Each prints one JSON line per result.

    python experiments/language_models.py STUDY --data DIR --out runs/language [--store DIR] [--steps N]

DIR contains clinc150/, conll2003/, glue/SST-2/, sms_spam/ and multi30k/, in their original formats. The language models
train on --store, or else DIR/wikipedia_en. On an accelerator their hidden sizes exceed those of the `_small` recipes.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import bertjax
from bertjax.data.labeled.splits import read_splits

SHOWN = (
    *("perplexity", "unigram_perplexity", "accuracy", "f1", "bleu", "spread", "signature"),
    *("split", "examples", "step", "tokens", "parameters", "tokens_per_s"),
)
FEW_LABELS = {"clinc150": "clinc150", "sst2": "glue/SST-2"}
WIDER = {
    "elmo": {"model.cells": 1024, "model.width": 512, "train.batch_size": 256, "train.learning_rate": 2e-3}
    | {"model.characters": 20, "model.filters": [32, 32, 64, 128, 256]},
    "ulmfit": {"model.cells": 512, "model.width": 256, "train.batch_size": 256, "train.learning_rate": 5e-3},
    "gpt": {"model.width": 512, "model.heads": 8, "train.batch_size": 128, "train.learning_rate": 5e-4},
    "transformer": {"train.batch_size": 256, "model.dropout": 0.15, "model.kernels": "plain"},
}


class Studies:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.data, self.out = options, options.data, options.out / options.study
        self.accelerated = jax.default_backend() != "cpu"
        self.out.mkdir(parents=True, exist_ok=True)

    def elmo(self) -> None:
        """Pre-train, and tag CoNLL-2003 from the frozen features."""
        self._tag("conll2003 with elmo", init=self._pretrain("elmo"))

    def tagger(self) -> None:
        """The same two-layer BiLSTM with embeddings trained from scratch. It is uncased, like the ELMo model."""
        overrides = {"model.layers": 2, "model.width": 200, "model.cased": False, "train.learning_rate": 5e-3}
        self._tag("conll2003 without elmo", overrides, recipe="lstm")

    def ulmfit(self) -> None:
        """Pre-train, adapt to the task's unlabeled training text, and fine-tune on 1,000 labeled examples."""
        run, labels = self._pretrain("ulmfit"), self._few_labels()
        overrides = {"train.batch_size": 128} if self.accelerated else {}
        text: dict[str, Any] = {
            "text": labels.with_suffix(".txt"),
            "layout": "sentences",
            "set": overrides | self._epochs(5),
        }
        workdir = self.out / f"tuned_{labels.name}"
        adapted_run = self._run(f"tuned on {labels.name}", lambda: bertjax.pretrain(**text, init=run, workdir=workdir))
        self._classify("with ulmfit", labels, init=adapted_run)

    def ulmfit_scratch(self) -> None:
        """The same architecture, trained from scratch on the 1,000 labeled examples."""
        model_overrides = {path: value for path, value in self._size("ulmfit").items() if path.startswith("model.")}
        self._classify("from scratch", self._few_labels(), model_overrides, recipe="ulmfit_small")

    def gpt(self) -> None:
        """Pre-train, generate text, and fine-tune on SMS spam."""
        run = self._pretrain("gpt")
        self._spam("sms with gpt", run, {})
        self._run("sample", lambda: {"text": bertjax.load(run).generate("the river flows", top_k=10)})

    def gpt_published(self) -> None:
        """OpenAI's weights on SMS spam. They come from the hub, unless --gpt names a directory."""
        self._spam("sms with openai-gpt", self.options.gpt, {} if self.accelerated else self._epochs(1))

    def transformer(self) -> None:
        """Multi30k, English to German."""
        data, workdir = self.data / "multi30k", self.out / "run"
        overrides = self._size("transformer") | self._epochs(30 if self.accelerated else 15)
        overrides |= {"train.eval_every": 1000}
        arguments: dict[str, Any] = {"task": "translate", "data": data}
        self._run(
            "multi30k dev",
            lambda: bertjax.finetune(**arguments, recipe="transformer_small", workdir=workdir, set=overrides),
        )
        self._run("multi30k test 2016", lambda: bertjax.evaluate(**arguments, model=workdir, split="test"))

    def _pretrain(self, model_type: str) -> Any:
        store, smoke = self.options.store, self.options.smoke
        corpus: Any = {"store": store} if store else {"text": self.data / "wikipedia_en" / "AA"}
        overrides = self._size(model_type) | ({"train.steps": 3, "task.eval_tokens": 1000} if smoke else {})
        arguments = {"recipe": f"{model_type}_small", "set": overrides}
        if self.options.steps and not smoke:
            overrides["train.steps"] = self.options.steps
        return self._run(model_type, lambda: bertjax.pretrain(**corpus, **arguments, workdir=self.out / "pretrained"))

    def _tag(self, name: str, overrides: dict[str, Any] | None = None, **model: Any) -> None:
        schedule = {"train.batch_size": 128 if self.accelerated else 32, "train.eval_every": 10**6}
        overrides = (overrides or {}) | schedule | self._epochs(8 if self.accelerated else 5) | {"task.max_length": 128}
        conll: dict[str, Any] = {"task": "ner", "data": self.data / "conll2003"}
        self._finetune(f"{name}, dev", **conll, set=overrides, **model)
        self._run(f"{name}, test", lambda: bertjax.evaluate(**conll, model=self.out / "finetuned", split="test"))

    def _classify(self, name: str, labels: Path, overrides: dict[str, Any] | None = None, **model: Any) -> None:
        overrides = (overrides or {}) | {"train.batch_size": 32, "train.eval_every": 10**6} | self._epochs(10)
        model |= {"workdir": self.out / f"finetuned_{labels.name}", "seeds": self.options.seeds}
        self._finetune(f"{labels.name} {name}", task="classify", data=labels, set=overrides, **model)

    def _spam(self, name: str, init: Any, overrides: dict[str, Any]) -> None:
        (data,) = (self.data / "sms_spam").glob("SMSSpamCollection*")
        overrides = {"task.max_length": 128, "train.eval_every": 10**6} | (overrides or self._epochs(3))
        self._finetune(name, task="classify", data=data, init=init, set=overrides)

    def _finetune(self, name: str, **arguments: Any) -> None:
        self._run(name, lambda: bertjax.finetune(**{"workdir": self.out / "finetuned"} | arguments))

    def _few_labels(self) -> Path:
        """Return a directory with 1,000 training examples and the dev split. Write unlabeled text to a sibling .txt."""
        task = self.options.task
        splits, directory = read_splits(task, self.data / FEW_LABELS[task]), self.out / task
        sampled_examples = random.Random(0).sample(splits["train"], 1000)
        sampled_labels = {example.label for example in sampled_examples}
        missing_label_examples = {
            example.label: example for example in splits["train"] if example.label not in sampled_labels
        }
        directory.mkdir(exist_ok=True)
        for name, examples in (
            ("train", [*missing_label_examples.values(), *sampled_examples][:1000]),
            ("dev", splits["dev"]),
        ):
            rows = (json.dumps({"text": example.text, "label": example.label}) + "\n" for example in examples)
            (directory / f"{name}.jsonl").write_text("".join(rows))
        if not (text := directory.with_suffix(".txt")).exists():
            # SST-2's shorter texts are mostly substrings of these.
            longest = sorted((example.text for example in splits["train"]), key=len)[-15_000:]
            text.write_text("\n\n".join(random.Random(0).sample(longest, len(longest))), "utf-8")
        return directory

    def _size(self, model_type: str) -> dict[str, Any]:
        return dict(WIDER[model_type]) if self.accelerated else {}

    def _epochs(self, epochs: int) -> dict[str, Any]:
        return {"train.steps": 3} if self.options.smoke else {"train.epochs": epochs}

    def _run(self, name: str, operation: Callable[[], Any]) -> Any:
        start_time, result = time.monotonic(), operation()
        metrics = {key: result[key] for key in SHOWN if key in result} or result
        line = {
            "study": self.options.study,
            "result": name,
            **metrics,
            "wall_s": round(time.monotonic() - start_time, 1),
        }
        print(json.dumps(line | {"device": jax.devices()[0].device_kind}), flush=True)
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=[name for name in vars(Studies) if not name.startswith("_")])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--store", type=Path, help="made by `bertjax prepare`")
    parser.add_argument("--steps", type=int, help="of pre-training, in place of the recipe's")
    parser.add_argument("--seeds", type=int, default=3, help="of the ULMFiT classifiers")
    parser.add_argument("--task", choices=FEW_LABELS, default="clinc150", help="of the ULMFiT classifiers")
    parser.add_argument("--gpt", default="openai-community/openai-gpt")
    parser.add_argument("--smoke", action="store_true", help="three steps of everything")
    options = parser.parse_args()
    getattr(Studies(options), options.study)()


if __name__ == "__main__":
    main()
