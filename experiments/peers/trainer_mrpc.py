"""MRPC with transformers' Trainer and dynamic padding: read, tokenize, train, save and evaluate.

    python experiments/peers/trainer_mrpc.py --data glue/MRPC --model google-bert/bert-base-uncased --workdir runs/peer

Needs `torch`, `transformers` and `accelerate`. Prints one JSON object.
"""

import argparse
import csv
import gzip
import json
from pathlib import Path

import torch
import transformers


def read(folder: Path, split: str, tokenizer: transformers.PreTrainedTokenizerBase) -> list[dict]:
    (path,) = folder.glob(f"{split}.tsv*")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        labels, _, _, first_texts, second_texts = zip(
            *list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[1:], strict=True
        )
    columns = {
        **tokenizer(list(first_texts), list(second_texts), truncation=True, max_length=128),
        "labels": map(int, labels),
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--learning_rate", type=float, default=4e-5)
    parser.add_argument("--bf16", action="store_true")
    flags = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(flags.model),
        transformers.TrainingArguments(
            flags.workdir,
            num_train_epochs=flags.epochs,
            per_device_train_batch_size=flags.batch_size,
            per_device_eval_batch_size=flags.batch_size,
            learning_rate=flags.learning_rate,
            warmup_steps=0.1,
            weight_decay=0.01,
            bf16=flags.bf16,
            use_cpu=not torch.cuda.is_available(),
            save_steps=10**9,  # One checkpoint, at the end.
            report_to="none",
            disable_tqdm=True,
        ),
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        train_dataset=read(flags.data, "train", tokenizer),
    )
    train_output = trainer.train()
    logits, labels, _ = trainer.predict(read(flags.data, "dev", tokenizer))
    accuracy = float((logits.argmax(-1) == labels).mean())
    print(
        json.dumps(
            {"step": train_output.global_step, "seconds": train_output.metrics["train_runtime"], "accuracy": accuracy}
        )
    )


if __name__ == "__main__":
    main()
