"""Time one BERT pre-training step (MLM + NSP, dropout 0.1, clip, AdamW) in PyTorch.

These are the peers that bertjax's step is compared with, in the same run on the same GPU:

  hf-eager     transformers' BertForPreTraining, bf16 autocast, SDPA, fused AdamW
  hf-compiled  the same under torch.compile
  tuned        the same model written for speed: no padding, fused QKV, the fastest fused
               attention, logits at masked positions only, torch.compile

Prints one JSON line per case. Throughput counts non-padding tokens only.
"""

import argparse
import gc
import json
import statistics
import time
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

VOCAB = 30522
SIZES = {"tiny": (2, 128, 2), "base": (12, 768, 12), "large": (24, 1024, 16)}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A CPU without these instructions emulates bfloat16, which would slow the peer unfairly.
HAS_BFLOAT16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()


def draw_lengths(rng, count, seq, ragged):
    """Full rows, or a Wikipedia-like mix: about a quarter full, half of all positions padding."""
    if not ragged:
        return np.full(count, seq)
    short = np.clip(rng.beta(1.1, 2.1, count) * seq, 8, seq).astype(int)
    return np.where(rng.random(count) < 0.235, seq, short)


def hf_case(size, seq, tokens, ragged, dropout, compiled):
    from transformers import BertConfig, BertForPreTraining

    layers, width, heads = size
    config = BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        intermediate_size=4 * width,
        attn_implementation="sdpa",
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    model = BertForPreTraining(config).to(DEVICE).train()
    rng = np.random.default_rng(0)
    row_count = tokens // seq
    valid_mask = np.arange(seq) < draw_lengths(rng, row_count, seq, ragged)[:, None]
    ids = rng.integers(1000, VOCAB, (row_count, seq)) * valid_mask
    batch = {
        "input_ids": ids,
        "token_type_ids": rng.integers(0, 2, (row_count, seq)),
        "labels": np.where(valid_mask & (rng.random((row_count, seq)) < 0.15), ids, -100),
        "next_sentence_label": rng.integers(0, 2, row_count),
    }
    if ragged:
        batch["attention_mask"] = valid_mask.astype(np.int64)
    batch = {name: torch.tensor(value, device=DEVICE) for name, value in batch.items()}
    forward = torch.compile(model) if compiled else model
    return model, lambda: forward(**batch).loss, int(valid_mask.sum())


class Layer(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.p = heads, dropout
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)

    def forward(self, x, starts, seq):
        q, k, v = self.qkv(x).view(len(x), 3, self.heads, -1).unbind(1)
        if starts is None:
            q, k, v = (t.unflatten(0, (-1, seq)).transpose(1, 2) for t in (q, k, v))
            context = F.scaled_dot_product_attention(q, k, v, dropout_p=self.p).transpose(1, 2)
        else:
            context = torch.ops.aten._flash_attention_forward(q, k, v, starts, starts, seq, seq, self.p, False, False)[
                0
            ]
        x = self.norm1(x + F.dropout(self.out(context.reshape(x.shape)), self.p)).bfloat16()
        return self.norm2(x + F.dropout(self.down(F.gelu(self.up(x))), self.p)).bfloat16()


class Tuned(nn.Module):
    def __init__(self, layers, width, heads, dropout):
        super().__init__()
        vocab = -(-VOCAB // 128) * 128
        self.p = dropout
        self.words, self.places = nn.Embedding(vocab, width), nn.Embedding(512, width)
        self.kinds = nn.Embedding(2, width)
        self.norm, self.head_norm = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)
        self.layers = nn.ModuleList(Layer(width, heads, dropout) for _ in range(layers))
        self.transform, self.pool = nn.Linear(width, width), nn.Linear(width, width)
        self.next, self.bias = nn.Linear(width, 2), nn.Parameter(torch.zeros(vocab))
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def embed(self, ids, places, kinds):
        segment_embeddings = torch.where(kinds[:, None] == 1, self.kinds.weight[1], self.kinds.weight[0])
        return F.dropout(self.norm(self.words(ids) + self.places(places) + segment_embeddings), self.p).bfloat16()

    def loss(self, x, masked, targets, firsts, is_next):
        hidden = self.head_norm(F.gelu(self.transform(x[masked])))
        mlm_loss = F.cross_entropy(F.linear(hidden, self.words.weight, self.bias), targets)
        return mlm_loss + F.cross_entropy(self.next(self.pool(x[firsts]).tanh()), is_next)


def tuned_case(size, seq, tokens, ragged, dropout):
    model = Tuned(*size, dropout).to(DEVICE)
    rng = np.random.default_rng(0)
    ends = np.cumsum(draw_lengths(rng, tokens // 8, seq, ragged))
    bounds = np.concatenate([[0], ends[ends < tokens], [tokens]])
    masked = np.sort(rng.choice(tokens, int(0.15 * tokens) // 8 * 8, replace=False))
    ids, positions, segment_ids, masked, cls_positions, is_next = (
        torch.tensor(value, device=DEVICE)
        for value in (
            rng.integers(1000, VOCAB, tokens),
            np.arange(tokens) - np.repeat(bounds[:-1], np.diff(bounds)),
            rng.integers(0, 2, tokens),
            masked,
            bounds[:-1],
            rng.integers(0, 2, len(bounds) - 1),
        )
    )
    sequence_offsets = torch.tensor(bounds, dtype=torch.int32, device=DEVICE) if ragged else None
    embed, loss = (torch.compile(f, dynamic=False) for f in (model.embed, model.loss))
    for layer in model.layers:
        layer.compile(dynamic=False)
    # cuDNN's kernel is the faster one on Hopper; the ragged case calls FlashAttention itself.
    backend_priority = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]

    def forward():
        with sdpa_kernel(backend_priority, set_priority=True):
            x = embed(ids, positions, segment_ids)
            for layer in model.layers:
                x = layer(x, sequence_offsets, seq)
        return loss(x, masked, ids[masked], cls_positions, is_next)

    return model, forward, tokens


def time_steps(model, forward, steps):
    """Return the seconds of the first step, the median seconds of later ones, and the last loss."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-6, fused=True)

    def run_steps(count):
        start = time.perf_counter()
        for _ in range(count):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BFLOAT16):
                loss = forward()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        value = loss.item()
        return (time.perf_counter() - start) / count, value

    first_step_seconds, _ = run_steps(1)
    run_steps(3)
    rounds = [run_steps(steps) for _ in range(3)]
    return first_step_seconds, statistics.median(seconds for seconds, _ in rounds), rounds[-1][1]


def release_memory():
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", help="PEER:SIZE:SEQ[:ragged][:nodrop], e.g. tuned:base:512:ragged")
    parser.add_argument("--tokens", type=int, default=65536, help="token slots per step")
    parser.add_argument("--steps", type=int, default=8, help="steps in each of three timed rounds")
    parser.add_argument("--take_turns", action="store_true", help="compile, then wait for a line on stdin")
    args = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    for case in args.cases:
        peer, size, seq, *options = case.split(":")
        shape = (int(seq), args.tokens, "ragged" in options, 0.0 if "nodrop" in options else 0.1)
        torch.compiler.reset()
        build = tuned_case if peer == "tuned" else partial(hf_case, compiled=peer == "hf-compiled")
        if args.take_turns:
            # Every layer runs one compiled graph, so two of them compile it in a fraction of the memory.
            time_steps(*build((2, *SIZES[size][1:]), *shape)[:2], steps=1)
            release_memory()
            print("ready", flush=True)
            input()
        model, forward, token_count = build(SIZES[size], *shape)
        first_step_seconds, seconds, loss = time_steps(model, forward, args.steps)
        row = {
            "case": case,
            "tokens_per_s": round(token_count / seconds),
            "step_ms": round(1e3 * seconds, 1),
            "first_step_s": round(first_step_seconds, 1),
            "loss": round(loss, 3),
        }
        del model, forward
        if DEVICE == "cuda":
            row["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 1)
        release_memory()
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
