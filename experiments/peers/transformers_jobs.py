"""The jobs of timings.py, implemented with transformers and tokenizers. Each takes the arguments of bertjax's command.

    python experiments/peers/transformers_jobs.py JOB --name=value ...

Training has `bf16=True`, batches are padded to their longest text, and for inference they are sorted by length.
Each job imports only what it needs.
"""

import csv
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

LENGTH = 128
TINY = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _documents(path: str) -> list[str]:
    return [json.loads(line)["text"] for line in Path(path).read_text("utf-8").split("\n") if line]


def _table(path: str) -> tuple[list[str], list[int]]:
    with open(path, encoding="utf-8-sig", newline="") as file:
        texts, names = zip(*list(csv.reader(file))[1:], strict=True)
    return list(texts), np.unique(names, return_inverse=True)[1].tolist()


def _train(model: Any, tokenizer: Any, workdir: str, rows: Any, collator: Any, **hyperparameters: Any) -> Any:
    import torch
    from transformers import Trainer, TrainingArguments

    output_options = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(
        workdir, bf16=True, use_cpu=not torch.cuda.is_available(), **output_options, **hyperparameters
    )
    trainer = Trainer(model, arguments, collator, rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return trainer


def vocab(text: str, size: int, out: str) -> None:
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer()
    tokenizer.train_from_iterator(_documents(text), int(size), show_progress=False)
    Path(out).mkdir(parents=True)
    tokenizer.save_model(out)


def prepare(text: str, vocab: str, out: str) -> None:
    """Tokenize in memory only, without sentence splitting, checksums or a validation split."""
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer(f"{vocab}/vocab.txt")
    encoded = tokenizer.encode_batch(_documents(text), add_special_tokens=False)
    Path(out).mkdir()
    np.save(f"{out}/ids.npy", np.concatenate([encoding.ids for encoding in encoded]).astype(np.uint16))
    tokenizer.save_model(out)


def pretrain(store: str, recipe: str, set: str, workdir: str) -> None:
    """Use the architecture and batch size of bert_tiny_fast, with AdamW, no sentence pairs and no evaluation."""
    from transformers import BertConfig, BertForMaskedLM, BertTokenizer, DataCollatorForLanguageModeling

    tokenizer, ids = BertTokenizer.from_pretrained(store), np.load(f"{store}/ids.npy").astype(np.int64)
    rows = [{"input_ids": row} for row in ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH)]
    model = BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), **TINY, **NO_DROPOUT))
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3)
    hyperparameters = {"max_steps": int(set.removeprefix("train.steps=")), "per_device_train_batch_size": 64}
    _train(model, tokenizer, workdir, rows, collator, learning_rate=2e-3, **hyperparameters)


def finetune(task: str, data: str, init: str, set: str, workdir: str) -> None:
    from transformers import BertForSequenceClassification, BertTokenizer, DataCollatorWithPadding

    tokenizer, (texts, labels) = BertTokenizer.from_pretrained(init), _table(data)
    model = BertForSequenceClassification.from_pretrained(init, **dict.fromkeys(NO_DROPOUT, 0.1))
    rows = [{"input_ids": ids, "labels": label} for ids, label in zip(tokenizer(texts).input_ids, labels, strict=True)]
    hyperparameters = {"num_train_epochs": float(set.removeprefix("train.epochs=")), "learning_rate": 4e-4}
    hyperparameters |= {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 64}
    validation_count = len(rows) // 10
    _train(
        model, tokenizer, workdir, rows[validation_count:], DataCollatorWithPadding(tokenizer), **hyperparameters
    ).predict(rows[:validation_count])


class Model:
    def __init__(self, folder: str) -> None:
        from transformers import BertForSequenceClassification, BertTokenizer

        self.tokenizer = BertTokenizer.from_pretrained(folder)
        self.model = BertForSequenceClassification.from_pretrained(folder).eval()

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts).input_ids

    def embed(self, texts: list[str]) -> list:
        def compute_mean_pooling(batch: Any) -> Any:
            mask = batch.attention_mask[..., None]
            return ((self.model.bert(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()

        return self._map(compute_mean_pooling, texts)

    def features(self, texts: list[str]) -> list:
        return self._map(lambda batch: self.model.bert(**batch).last_hidden_state.numpy(), texts)

    def predict(self, texts: list[str]) -> list:
        return self._map(lambda batch: self.model(**batch).logits.softmax(-1).numpy(), texts)

    def _map(self, run: Callable, texts: list[str]) -> list:
        import torch

        ids, results = self.tokenize(texts), {}
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        with torch.inference_mode():
            for start in range(0, len(order), 64):
                batch_indices = order[start : start + 64]
                batch = self.tokenizer.pad({"input_ids": [ids[index] for index in batch_indices]}, return_tensors="pt")
                results.update(zip(batch_indices, run(batch), strict=True))
        return [results[index] for index in range(len(ids))]


load = Model


def evaluate(task: str, data: str, model: str) -> None:
    texts, labels = _table(data)
    print((np.argmax(Model(model).predict(texts), axis=1) == labels).mean(), file=sys.stderr)


def predict(model: str, input: str, out: str) -> None:
    texts, _ = _table(input)
    rows = zip(texts, Model(model).predict(texts), strict=True)
    with open(out, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows((text, probabilities.argmax(), probabilities.max()) for text, probabilities in rows)


def export(model: str, out: str) -> None:
    loaded_model = Model(model)
    loaded_model.model.save_pretrained(out)
    loaded_model.tokenizer.save_pretrained(out)


if __name__ == "__main__":
    globals()[sys.argv[1]](**dict(flag.removeprefix("--").split("=", 1) for flag in sys.argv[2:]))
