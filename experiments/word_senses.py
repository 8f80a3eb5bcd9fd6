"""Word sense disambiguation of "bank" (river or financial) from a model's contextual features.

    python experiments/word_senses.py runs/elmo wikipedia/AC

As in Peters et al. 2018, each occurrence is assigned the sense with the nearest mean vector, computed leave-one-out.
The sentences are the sixteen below, and those of the corpus that contain cue words of exactly one sense.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

import bertjax
from bertjax.data.readers import read_documents

CUES = {
    "river": re.compile(r"\b(rivers?|streams?|lakes?|canals?|creeks?)\b", re.IGNORECASE),
    "money": re.compile(r"\b(money|loans?|financ\w+|currency|credit|debts?|deposits?|interest)\b", re.IGNORECASE),
}
# Written for this study by a language model.
WRITTEN = {
    "river": [
        "The village lies on the left bank of the river.",
        "Willows grow along the steep bank where the stream bends.",
        "The army crossed the water and camped on the far bank.",
        "Floods washed away the muddy bank below the bridge.",
        "The castle was built on the north bank of the Danube.",
        "Boats were pulled up onto the sandy bank at low tide.",
        "A path follows the eastern bank as far as the lake.",
        "Otters dig their dens in the bank beside the creek.",
    ],
    "money": [
        "The central bank raised interest rates again.",
        "She borrowed money from the bank to buy a house.",
        "The bank reported a large profit in the third quarter.",
        "He opened a savings account at a local bank.",
        "The government rescued the bank after its loans failed.",
        "She was appointed director of an investment bank.",
        "Customers withdrew their deposits before the bank collapsed.",
        "The bank charges a fee for every payment abroad.",
    ],
}


def found_in(text: Path) -> dict[str, list[str]]:
    """Return an equal number of corpus sentences for each sense."""
    sentences_by_sense: dict[str, list[str]] = {sense: [] for sense in CUES}
    for document in read_documents(text):
        for sentence in re.split(r"(?<=\.)\s+|\n", document.text):
            if " bank " in sentence.lower():
                senses = [sense for sense, cue in CUES.items() if cue.search(sentence)]
                if len(senses) == 1:
                    sentences_by_sense[senses[0]].append(sentence)
    min_count = min(map(len, sentences_by_sense.values()))
    return {sense: sentences[:min_count] for sense, sentences in sentences_by_sense.items()}


def separation(model: Any, senses: dict[str, list[str]]) -> dict[str, Any]:
    """Return the accuracy of each contextual layer. The embedding layer is skipped. Chance level is 0.5."""
    texts = [text for sentences in senses.values() for text in sentences]
    features = zip(model.features(texts, layers="all", per="word"), model.words(texts), strict=True)
    vectors_KND = np.stack([layers[1:, [*map(str.lower, words)].index("bank")] for layers, words in features], axis=1)
    vectors_KND /= np.linalg.norm(vectors_KND, axis=-1, keepdims=True)
    sense_N = np.repeat([0, 1], len(texts) // 2)
    same_sense_NN, other_sense_NN = (
        (sense_N[:, None] == sense_N) & ~np.eye(len(texts), dtype=bool),
        sense_N[:, None] != sense_N,
    )
    means_2KND = np.stack([mask @ vectors_KND / mask.sum(1, keepdims=True) for mask in (same_sense_NN, other_sense_NN)])
    same_distance_KN, other_distance_KN = np.linalg.norm(means_2KND - vectors_KND, axis=-1)
    return {"sentences": len(texts), "accuracy": (same_distance_KN < other_distance_KN).mean(-1).round(3).tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="that the model was not trained on")
    args = parser.parse_args()
    model = bertjax.load(args.model)
    print(json.dumps({"written": separation(model, WRITTEN), "found": separation(model, found_in(args.text))}))


if __name__ == "__main__":
    main()
