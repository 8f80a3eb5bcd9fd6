"""The worker process of `bench infer`. It benchmarks one library, and imports only what that library needs."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

QUERY = "How do I renew a library book online?"
QUERY_COUNT = 200
EmbedFunction = Callable[[list[str]], np.ndarray]


def load_bertjax(model: str, dtype: Any, **_: Any) -> tuple[EmbedFunction, str]:
    import jax

    import bertjax

    return bertjax.load(model, dtype=dtype).embed, jax.default_backend()


def load_transformers(model: str, dtype: str, max_length: int, **settings: Any) -> tuple[EmbedFunction, str]:
    import torch
    from transformers import AutoModel, AutoTokenizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(model)
    dtype = "bfloat16" if dtype == "mixed" else dtype
    encoder: Any = AutoModel.from_pretrained(model, attn_implementation="sdpa", dtype=getattr(torch, dtype))
    encoder.to(device)

    @torch.inference_mode()
    def compute_mean_embeddings(ids_BL: np.ndarray, mask_BL: np.ndarray) -> np.ndarray:
        ids, mask = torch.from_numpy(ids_BL).to(device), torch.from_numpy(mask_BL).to(device)
        x_BLD = encoder(input_ids=ids, attention_mask=mask).last_hidden_state.float()
        return ((x_BLD * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).cpu().numpy()

    def tokenize_texts(texts: list[str]) -> Any:
        return tokenizer(texts, truncation=True, max_length=max_length)["input_ids"]

    return _make_sorted_batch_embedder(tokenize_texts, compute_mean_embeddings, **settings), device


def load_onnxruntime(onnx: str, tokenizer_json: str, max_length: int, **settings: Any) -> tuple[EmbedFunction, str]:
    import onnxruntime
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_json)
    tokenizer.enable_truncation(max_length)
    has_gpu = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings["cores"]  # The default thread count ignores the process's affinity.
    session = onnxruntime.InferenceSession(
        onnx, options, ["CUDAExecutionProvider" if has_gpu else "CPUExecutionProvider"]
    )
    input_names = [model_input.name for model_input in session.get_inputs()]

    def compute_mean_embeddings(ids_BL: np.ndarray, mask_BL: np.ndarray) -> np.ndarray:
        inputs = {"input_ids": ids_BL, "attention_mask": mask_BL, "token_type_ids": 0 * ids_BL}
        x_BLD = session.run(None, {name: inputs[name] for name in input_names})[0]
        return ((mask_BL / mask_BL.sum(1, keepdims=True)).astype(np.float32)[:, None] @ x_BLD)[:, 0]

    def tokenize_texts(texts: list[str]) -> Any:
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]

    return _make_sorted_batch_embedder(
        tokenize_texts, compute_mean_embeddings, **settings
    ), "cuda" if has_gpu else "cpu"


def _make_sorted_batch_embedder(
    encode: Callable, compute_means: Callable, batch_size: int, normalize: bool, **_: Any
) -> EmbedFunction:
    """Return an embedding function that sorts texts by token count, to minimize padding."""

    def embed_texts(texts: list[str]) -> np.ndarray:
        ids = encode(texts)
        lengths_N = np.array([len(row) for row in ids])
        order_N, batch_embeddings = np.argsort(-lengths_N), []
        for batch_B in np.split(order_N, range(batch_size, len(texts), batch_size)):
            mask_BL = np.arange(lengths_N[batch_B[0]]) < lengths_N[batch_B, None]
            ids_BL = np.zeros(mask_BL.shape, np.int64)
            ids_BL[mask_BL] = [token for index in batch_B for token in ids[index]]
            batch_embeddings.append(compute_means(ids_BL, mask_BL.astype(np.int64)))
        vectors_ND = np.concatenate(batch_embeddings)[np.argsort(order_N)]
        return vectors_ND / np.linalg.norm(vectors_ND, axis=1, keepdims=True) if normalize else vectors_ND

    return embed_texts


def time_library(library: str, directory: Path, launch_time: float, *, first_only: bool) -> dict[str, Any]:
    """`launch_time` is the `time.time()` at which this process was launched."""
    load_library: Any = {"bertjax": load_bertjax, "transformers": load_transformers, "onnxruntime": load_onnxruntime}[
        library
    ]
    embed, device = load_library(**json.loads((directory / "settings.json").read_bytes()))
    embed([QUERY])
    result = {"device": device, "first_answer_s": time.time() - launch_time}
    if first_only:
        return result
    sentences = json.loads((directory / "sentences.json").read_bytes())
    start_time, cpu_start = time.perf_counter(), time.process_time()
    vectors_ND = embed(sentences)
    result |= {"bulk_s": time.perf_counter() - start_time, "bulk_cpu_s": time.process_time() - cpu_start}
    np.save(directory / f"{library}.npy", vectors_ND)
    if device != "cpu":  # On an accelerator, compilation can be most of bulk_s.
        start_time = time.perf_counter()
        embed(sentences)
        result["bulk_repeat_s"] = time.perf_counter() - start_time
    query_seconds = []
    for _ in range(QUERY_COUNT):
        start_time = time.perf_counter()
        embed([QUERY])
        query_seconds.append(time.perf_counter() - start_time)
    return result | {"query_ms": 1000 * statistics.median(query_seconds)}


if __name__ == "__main__":
    library, folder, started, extent = sys.argv[1:]
    print(json.dumps(time_library(library, Path(folder), float(started), first_only=extent == "first")))
