"""`finetune`, `evaluate` and `predict` for translation."""

import itertools
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bertjax.commands.finetuning.ancestry import (
    collect_ancestor_digests,
    collect_digests,
    get_split_record,
    save_training_record,
)
from bertjax.commands.finetuning.training_record import NO_DIGESTS, SplitRecord, read_digests, read_split_record
from bertjax.commands.finetuning.translation_data import (
    compute_fingerprint,
    compute_pair_digests,
    find_held_out_indices,
    find_seen_sentences,
    partition_pairs,
)
from bertjax.core.config import apply_overrides, require, validate_evaluation_overrides
from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, write_atomically, write_json
from bertjax.core.log import create_progress_bar, log_info
from bertjax.core.outputs import guard_outputs
from bertjax.data.labeled.cells import Record, make_unused_name, normalize_name
from bertjax.data.labeled.table_writer import open_table_writer, open_text_writer
from bertjax.data.labeled.tables import ARROW_SUFFIXES, WORKBOOK_SUFFIXES, read_table
from bertjax.data.parallel_corpus import ParallelCorpus, ParallelText, read_lines
from bertjax.data.readers.lines import get_format_suffix
from bertjax.inference.table_examples import read_input_rows
from bertjax.inference.translator import Translator, compute_bleu, import_sacrebleu, open_translator
from bertjax.runs.experiment import Experiment
from bertjax.runs.initialization import build_initial_params, resolve_initialization
from bertjax.runs.loading import open_model
from bertjax.runs.run_directory import RunDirectory
from bertjax.runs.train import run_training
from bertjax.tasks.language_config import TranslationConfig
from bertjax.tasks.translation import TranslationTask
from bertjax.text import vocab_training
from bertjax.text.tokenizer import Tokenizer, load_tokenizer
from bertjax.training.schedule import TrainingPlan

TRANSLATIONS_FILE = "translations.txt"
SENTENCES_PER_CHUNK = 2048
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", *WORKBOOK_SUFFIXES, *ARROW_SUFFIXES)


def train_translator(
    experiment: Experiment,
    data: str,
    run_directory: RunDirectory,
    *,
    overridden_paths: Collection[str],
    split: str | None,
    encoding: str | None,
) -> dict[str, Any]:
    """Start or resume a translation run, and report on `split`. The caller must hold the lock on `run_directory`."""
    import_sacrebleu()  # Fail before training if it is not installed.
    initialization = resolve_initialization(experiment, run_directory, overridden_paths)
    experiment, initial_model = initialization.experiment, initialization.initial_model
    experiment.validate_compatibility()

    # A resumed run reuses its recorded partition, even if its ancestors have changed.
    saved_record = read_split_record(run_directory.path) if run_directory.latest_step else None
    if saved_record:
        split, encoding = split or saved_record.split, encoding or saved_record.encoding
    corpus = ParallelCorpus(data, experiment.task.source, experiment.task.target, encoding)
    log_info(
        f"Translating from {corpus.source} to {corpus.target}. The direction is set by task.source and task.target."
    )
    ancestor_digests = collect_ancestor_digests(run_directory, initial_model, {"encoding": encoding})
    excluded_digests = NO_DIGESTS if run_directory.latest_step else ancestor_digests
    pairs = corpus.read_split("train")
    record = SplitRecord(fingerprint=compute_fingerprint(pairs), split=split, encoding=encoding)
    split = split or ("dev" if corpus.has_split("dev") else "held_out")
    if corpus.has_split("dev"):
        report_pairs, dev = _read_split(corpus, split, None), corpus.read_split("dev")
        if experiment.train.select:
            seen_indices = tuple(np.flatnonzero(find_seen_sentences(excluded_digests, dev.sources)).tolist())
            record = replace(
                record, excluded_dev_indices=saved_record.excluded_dev_indices if saved_record else seen_indices
            )
            dev, _ = partition_pairs(dev, record.excluded_dev_indices)
            require(dev.sources, "--init was trained on every dev sentence, so train.select needs other dev files.")
    else:
        record = replace(record, held_out_indices=find_held_out_indices(pairs, excluded_digests, saved_record))
        pairs, dev = partition_pairs(pairs, record.held_out_indices)
        log_info(f"There are no dev files, so {len(dev.sources):,} of the training pairs are held out.")
        report_pairs = dev if split == "held_out" else corpus.read_split(split)
    if run_directory.latest_step:
        tokenizer = load_tokenizer(run_directory.vocab_directory)
    else:
        tokenizer = (
            initial_model.tokenizer if initial_model else _train_shared_tokenizer(pairs, experiment.model.vocab_size)
        )
    task_config = replace(experiment.task, source=corpus.source, target=corpus.target)
    model_config = replace(experiment.model, vocab_size=tokenizer.size)
    task = TranslationTask(pairs, dev, tokenizer, task_config)
    if not run_directory.latest_step:
        write_json(run_directory.request_path, {})  # Marks the directory as a run directory.
        tokenizer.save(run_directory.vocab_directory)

    def save_record(_: TrainingPlan) -> None:
        if record != saved_record:
            save_training_record(run_directory, record, compute_pair_digests(pairs), ancestor_digests)

    result = run_training(
        replace(experiment, model=model_config, task=task_config),
        task,
        run_directory,
        data={
            "vocabulary": tokenizer.fingerprint,
            "training data": task.train_dataset.fingerprint,
            "path": str(corpus.path),
        },
        make_initial_params=lambda trainer: build_initial_params(trainer, initialization, tokenizer, {}),
        eval_size=len(dev.sources),
        on_plan=save_record,
    )
    # Uses the same config as `evaluate`. A source over the maximum sequence length counts as untranslated.
    translator = Translator(
        result.params, replace(model_config, dtype="float32", kernels="auto"), task_config, tokenizer
    )
    source_lengths = zip(report_pairs.sources, map(len, tokenizer.encode(report_pairs.sources)), strict=True)
    translations = translator([text * (length < model_config.longest) for text, length in source_lengths])
    write_atomically(run_directory.path / TRANSLATIONS_FILE, "".join(f"{line}\n" for line in translations))
    digests = read_digests(run_directory.path)
    digests = np.union1d(compute_pair_digests(pairs), ancestor_digests) if digests is None else digests
    report = {"task": "translate", "split": split} | compute_bleu(translations, report_pairs.targets, corpus.target)
    report |= _count_overlap(digests, report_pairs.sources) | result.metrics | result.report
    write_json(run_directory.report_path, report)
    return report


def _read_split(
    corpus: ParallelCorpus, split: str, record: SplitRecord | None, digests: np.ndarray = NO_DIGESTS
) -> ParallelText:
    if split != "held_out":
        return corpus.read_split(split)
    require(not corpus.has_split("dev"), f"{corpus.path} has dev files, so nothing is held out. Use --split dev.")
    pairs = corpus.read_split("train")
    return partition_pairs(pairs, find_held_out_indices(pairs, digests, record))[1]


def _count_overlap(digests: np.ndarray, sources: list[str]) -> dict[str, int]:
    if seen_count := int(find_seen_sentences(digests, sources).sum()):
        log_info(f"{seen_count:,} of the {len(sources):,} evaluated sentences also occur in training.")
    return {"seen_in_training": seen_count}


def _train_shared_tokenizer(pairs: ParallelText, vocab_size: int) -> Tokenizer:
    """Train one tokenizer for both languages. SentencePiece preserves case and spacing, unlike WordPiece."""
    passages = vocab_training.sample_passages(itertools.chain(*pairs), vocab_training.SAMPLE_CHARACTER_COUNT)
    return vocab_training.train_sentencepiece(passages, vocab_size, model_type="bpe", cased=True)


def evaluate_translation(
    data: str,
    model: PathLike | None,
    predictions: PathLike | None,
    split: str | None,
    out: PathLike | None,
    overrides: dict[str, Any],
    encoding: str | None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Compute BLEU for `model` or the file `predictions`, and write the translations to `out` if it is set."""
    import_sacrebleu()
    allowed_paths = ("task.source", "task.target", "task.beam", "task.length_penalty")
    validate_evaluation_overrides(overrides, allowed_paths)
    loaded_model = open_model(model) if model else None
    translator = open_translator(loaded_model, overrides) if loaded_model else None
    task = translator.task if translator else apply_overrides(Experiment(task=TranslationConfig()), overrides).task
    corpus = ParallelCorpus(data, task.source, task.target, encoding)
    split = split or next((name for name in ("dev", "test") if corpus.has_split(name)), "held_out")
    digests = collect_digests(loaded_model, {"encoding": encoding})
    sources, references = _read_split(corpus, split, get_split_record(loaded_model), digests)
    path = Path(out).expanduser() if out else None
    output_paths = [path / TRANSLATIONS_FILE if path.is_dir() else path] if path else []
    predictions_path = Path(predictions).expanduser() if predictions else None
    languages = {f".{corpus.source}", f".{corpus.target}"}
    data_paths = [file for file in corpus.path.iterdir() if languages & {*map(str.lower, file.suffixes)}]
    with guard_outputs("evaluate", output_paths, input_paths=[predictions_path, *data_paths], overwrite=overwrite):
        lines = translator(sources) if translator else _read_predictions(predictions_path or Path(), encoding)
        while len(lines) > len(references) and not lines[-1]:
            lines.pop()
        metrics = compute_bleu(lines, references, corpus.target)
        for output_path in output_paths:
            with open_text_writer(output_path) as file:
                file.writelines(f"{line}\n" for line in lines)
    return {"task": "translate", "split": split} | metrics | (_count_overlap(digests, sources) if loaded_model else {})


def _read_predictions(path: Path, encoding: str | None) -> list[str]:
    if get_format_suffix(path) not in _TABLE_SUFFIXES:
        return list(read_lines(path, encoding))
    table = read_table(path, encoding=encoding, names=["prediction"])
    name = next((name for name in reversed(table.names) if normalize_name(name).endswith("prediction")), None)
    require(
        name,
        f"{path} has no column named prediction. Pass a file with one translation per line, or the output of "
        "`predict`.",
    )
    return [str(record.get(str(name)) or "") for _, record in table.records]


def translate_file(
    translator: Translator, input: Any, output_path: Path, text_column: str | None, encoding: str | None
) -> dict[str, Any]:
    """Translate each line or row of `input`. A tabular `output_path` gets each row with a `prediction` column."""
    start_time, sentence_count = time.perf_counter(), 0
    records: Iterator[tuple[Record, str]]
    if isinstance(input, Path) and get_format_suffix(input) not in _TABLE_SUFFIXES:
        column_names, records = ["text"], (({"text": line}, line) for line in read_lines(input, encoding))
    else:
        column_names, rows = read_input_rows(
            None, read_table(input, encoding=encoding, names=[text_column]), text_column, None
        )
        records = ((record, example.text) for record, example in rows)  # type: ignore[union-attr]
    column, as_table = make_unused_name("prediction", column_names), get_format_suffix(output_path) in _TABLE_SUFFIXES

    writer: Any = open_table_writer(output_path, [*column_names, column]) if as_table else open_text_writer(output_path)
    with writer as file, create_progress_bar(unit=" sentences", desc="Translating") as progress_bar:
        while chunk := list(itertools.islice(records, SENTENCES_PER_CHUNK)):
            for (record, _), line in zip(chunk, translator([text for _, text in chunk]), strict=True):
                _ = file({**record, column: line}) if as_table else file.write(f"{line}\n")
            sentence_count += len(chunk)
            progress_bar.update(len(chunk))
        if not sentence_count:
            raise DataError("The input has no sentences. Check the input path.")
    seconds = time.perf_counter() - start_time
    return {
        "out": str(output_path),
        "examples": sentence_count,
        "seconds": seconds,
        "examples_per_s": sentence_count / seconds,
    }
