"""Times `bertjax prepare` against datasets_prepare.py on the same text and cores, in alternating rounds.

    python experiments/peers/compare_prepare.py --text WIKIPEDIA --peer_python ENV/bin/python

The peer needs `datasets` and `transformers`. Prints one JSON object, of medians.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bertjax.data.readers import read_documents

OURS = "import json, sys; from bertjax.commands.prepare import prepare; print(json.dumps(prepare(*sys.argv[1:])))"


def write_corpus(text: str, corpus: Path, megabytes: int) -> None:
    with corpus.open("wb") as file:
        for document in read_documents(text):
            file.write(json.dumps({"text": document.text}, ensure_ascii=False).encode() + b"\n")
            if file.tell() >= megabytes * 1e6:
                return


def measure(*command: object) -> dict[str, float]:
    """`wall_s` and `cpu_s` cover the whole process and its workers; `job_s` is what the program reports."""
    start_time, cpu_before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    result = json.loads(subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout)
    wall_seconds, cpu_seconds = (
        time.perf_counter() - start_time,
        sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before,
    )
    return {"tokens": result["tokens"], "job_s": result["seconds"], "wall_s": wall_seconds, "cpu_s": cpu_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True)
    parser.add_argument("--peer_python", default=sys.executable)
    parser.add_argument("--vocab", default="google-bert/bert-base-uncased")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    bertjax_results, peer_results = [], []
    with tempfile.TemporaryDirectory() as directory:
        corpus = Path(directory, "corpus.jsonl")
        write_corpus(flags.text, corpus, flags.megabytes)
        megabytes = corpus.stat().st_size / 1e6
        for index in range(flags.rounds):
            bertjax_results.append(
                measure(sys.executable, "-c", OURS, corpus, flags.vocab, Path(directory, str(index)))
            )
            peer_results.append(
                measure(flags.peer_python, Path(__file__).with_name("datasets_prepare.py"), corpus, flags.vocab)
            )
            print(f"bertjax {bertjax_results[-1]}\npeer    {peer_results[-1]}", file=sys.stderr)
    bertjax_medians, peer_medians = (
        {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for runs in (bertjax_results, peer_results)
    )
    # The peer's time excludes imports and bertjax's includes them, so the ratio favors the peer.
    print(
        json.dumps(
            {
                "megabytes": megabytes,
                "bertjax": bertjax_medians,
                "peer": peer_medians,
                "speedup": peer_medians["job_s"] / bertjax_medians["wall_s"],
            },
            indent=2,
        )
    )


if __name__ == "__main__":
    main()
