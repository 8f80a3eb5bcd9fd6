"""Benchmarks embedding against transformers and ONNX Runtime, with the same weights, sentences, dtype and cores."""

import importlib.util
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import loky
import numpy as np

from bertjax.core.config import require
from bertjax.core.errors import BertjaxError
from bertjax.core.files import PathLike, write_json
from bertjax.core.hub import resolve_model_directory
from bertjax.core.log import log_info
from bertjax.core.temporary import create_temporary_directory
from bertjax.data.demo_corpus import write_demo_corpus
from bertjax.data.readers import read_documents
from bertjax.runs.loading import open_model
from bertjax.text.sentences import split_document

ONNX_FILE = "onnx/model.onnx"


def benchmark_inference(
    model: str,
    text: Sequence[PathLike],
    sentence_count: int,
    onnx: str | None,
    *,
    batch_size: int,
    dtype: str,
    rounds: int,
) -> dict[str, Any]:
    loaded_model, core_count = open_model(model), loky.cpu_count()
    pooling = loaded_model.pooling
    require(
        loaded_model.run is None,
        f"{model} is a run, which the other libraries cannot open. Use `bertjax export` first.",
    )
    require(
        pooling.modes == ("mean",) and not pooling.projections,
        f"{model} does not pool by the mean. Choose a --model with mean pooling.",
    )
    libraries = [
        "bertjax",
        *(["transformers"] if all(map(importlib.util.find_spec, ("torch", "transformers"))) else []),
    ]
    if onnx:
        require(importlib.util.find_spec("onnxruntime"), "--onnx needs ONNX Runtime. Run `pip install onnxruntime`.")
        require(dtype == "float32", "ONNX Runtime is timed only in float32. Omit --dtype or --onnx.")
        onnx = onnx if Path(onnx).is_file() else str(resolve_model_directory(onnx, [ONNX_FILE]) / ONNX_FILE)
        libraries.append("onnxruntime")

    with create_temporary_directory("bertjax-bench-") as directory:
        sentences = _sample_sentences(text, sentence_count, directory)
        loaded_model.tokenizer.save(directory)
        worker_config = {
            # A local directory, so that no library's time includes hub requests.
            "model": str(resolve_model_directory(model, ["*.json", "vocab.txt", "model*.safetensors"])),
            **{
                "onnx": onnx,
                "tokenizer_json": str(directory / "tokenizer.json"),
                "max_length": loaded_model.max_length,
            },
            **{"normalize": pooling.normalize, "batch_size": batch_size, "dtype": dtype, "cores": core_count},
        }
        write_json(directory / "settings.json", worker_config)
        write_json(directory / "sentences.json", sentences)
        round_results = [
            {library: _benchmark_library(library, directory) for library in libraries} for _ in range(rounds)
        ]
        embeddings = {library: np.load(directory / f"{library}.npy") for library in libraries}

    results = {
        library: {
            name: statistics.median_low(round_result[library][name] for round_result in round_results)
            for name in round_results[0][library]
        }
        for library in libraries
    }
    for library, result in results.items():
        result["sentences_per_s"] = len(sentences) / result["bulk_s"]
        if library != "bertjax":
            result["bulk_speedup"] = result["bulk_s"] / results["bertjax"]["bulk_s"]
            result["query_speedup"] = result["query_ms"] / results["bertjax"]["query_ms"]
            result["largest_difference"] = float(np.abs(embeddings[library] - embeddings["bertjax"]).max())
    token_count = sum(min(len(ids) + 2, loaded_model.max_length) for ids in loaded_model.tokenizer.encode(sentences))
    return {
        "model": model,
        "sentences": len(sentences),
        "tokens": token_count,
        "cores": core_count,
        "dtype": dtype,
    } | results


def _sample_sentences(text: Sequence[PathLike], count: int, directory: Path) -> list[str]:
    """Return a seeded random sample of `count` distinct sentences."""
    if not text:
        text = [directory / "corpus.jsonl"]
        write_demo_corpus(directory / "corpus.jsonl")
    sentences = (sentence.strip() for document in read_documents(text) for sentence in split_document(document.text))
    distinct = list(dict.fromkeys(itertools.islice(filter(None, sentences), 10 * count)))
    require(len(distinct) >= count, f"The text has {len(distinct):,} distinct sentences. Lower --sentences.")
    return random.Random(0).sample(distinct, count)


def _benchmark_library(library: str, directory: Path) -> dict[str, Any]:
    """Each round starts with an empty compilation cache, so bertjax's bulk time includes compilation."""
    log_info(f"Timing {library}.")
    with create_temporary_directory("bertjax-bench-") as cache_directory:
        environment = os.environ | {"XDG_CACHE_HOME": str(cache_directory)}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)

        def run_worker(mode: str) -> dict[str, Any]:
            arguments = [
                "-m",
                "bertjax.commands.benchmarks.inference_worker",
                library,
                str(directory),
                str(time.time()),
                mode,
            ]
            process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
            if process.returncode:
                raise BertjaxError(f"Timing {library} failed: {process.stderr.strip()[-500:]}")
            return json.loads(process.stdout.splitlines()[-1])

        return run_worker("all") | {"first_answer_cached_s": run_worker("first")["first_answer_s"]}
