"""Train gensim's word2vec with the vocabulary, documents, embedding size and epochs of a finished bertjax run.

    python experiments/peers/gensim_word2vec.py runs/word2vec gensim.txt

It feeds the run's token store through gensim's fastest input, `corpus_file`, and uses gensim's default learning rate.
Prints one JSON line with the training throughput. `bertjax evaluate` accepts the output file.
"""

import argparse
import json
import os
import tempfile
import time

import numpy as np
from gensim.models import Word2Vec

from bertjax.data.store import Store
from bertjax.runs.run_directory import RunDirectory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("out")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    run_directory = RunDirectory(args.run)
    experiment, store = (
        run_directory.read_experiment(),
        Store.open(run_directory.path / run_directory.read_run_config()["data"]["stores"][0]),
    )
    task, split, words, epochs = (
        experiment.task,
        store.train,
        np.array(store.tokenizer.tokens, object),
        round(experiment.train.epochs),
    )

    model = Word2Vec(
        vector_size=experiment.model.embedding_width, window=task.window, sg=task.method == "skipgram", min_count=1,
        negative=task.negatives, sample=task.subsample, workers=args.workers,
    )  # fmt: skip
    model.build_vocab_from_freq({words[index]: int(store.token_counts[index]) for index in store.tokenizer.regular_ids})
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as corpus_file:
        for start, stop in zip(*split.get_document_bounds(np.arange(split.document_count)), strict=True):
            print(" ".join(words[split.read_tokens(np.arange(start, stop))]), file=corpus_file)
        corpus_file.flush()
        wall_seconds, cpu_seconds = time.perf_counter(), time.process_time()
        model.train(corpus_file=corpus_file.name, total_words=split.token_count, epochs=epochs)
        wall_seconds, cpu_seconds = time.perf_counter() - wall_seconds, time.process_time() - cpu_seconds
    model.wv.save_word2vec_format(args.out)
    token_count = epochs * split.token_count
    print(
        json.dumps(
            {
                "tokens": token_count,
                "seconds": wall_seconds,
                "cpu_seconds": cpu_seconds,
                "tokens_per_s": token_count / wall_seconds,
            }
        )
    )


if __name__ == "__main__":
    main()
