"""Made-up text for the fixtures and the documented programs."""

import csv
import itertools
import json
import random

COLORS = ["red", "green", "blue"]
ANIMALS = ["fox", "owl", "otter", "heron", "badger", "moth"]
VERBS = ["sees", "finds", "paints", "follows"]
OBJECTS = ["kite", "lamp", "drum", "café", "bridge"]


def sample_sentences(count, seed):
    """Distinct lists of words: article, color, animal, verb, article, object."""
    articles = (["The", "A"], ["the", "a"])
    sentences = list(itertools.product(articles[0], COLORS, ANIMALS, VERBS, articles[1], OBJECTS))
    return random.Random(seed).sample(sentences, count)


def format_sentence(words):
    return " ".join(words) + "."


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def write_table(path, header, rows, delimiter=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])


def write_corpus(path, seed=0):
    documents = ("\n".join(map(format_sentence, sample_sentences(8, 100 * seed + index))) for index in range(30))
    write_text(path, "\n\n".join(documents) + "\n")


def write_labeled_table(path, seed=0):
    write_table(path, ["text", "label"], [(format_sentence(words), words[1]) for words in sample_sentences(80, seed)])


def write_task_files(directory):
    write_corpus(directory / "corpus.txt")
    write_text(directory / "phrases.txt", "red fox\nblue heron\nthe bridge\n")
    write_labeled_table(directory / "single_label.csv")

    pairs = list(zip(sample_sentences(80, 1), sample_sentences(80, 2), strict=True))
    rows = [(format_sentence(words), f"{words[1]}|{words[3]}") for words, _ in pairs]
    write_table(directory / "multi_label.csv", ["text", "label"], rows)
    rows = [(*map(format_sentence, pair), pair[1][1]) for pair in pairs]
    write_table(directory / "pairs.csv", ["sentence1", "sentence2", "label"], rows)
    rows = [(first, second, 100 + 3 * len(color) + len(first) / 7) for first, second, color in rows]
    write_table(directory / "regression.csv", ["sentence1", "sentence2", "score"], rows)

    for seed, (split, count) in enumerate({"train": 48, "dev": 8}.items(), 3):
        sentences = sample_sentences(count, seed)
        _write_tagging_file(directory / "tagging" / f"{split}.conll", sentences)
        _write_spans_file(directory / "spans" / f"{split}.json", sentences)
        _write_multiple_choice_file(directory / "multiple_choice" / f"{split}.csv", sentences)
        _write_translation_files(directory / "translation" / split, sample_sentences(4 * count, seed))


def _write_tagging_file(path, sentences):
    tags = ["O", "B-ANIMAL", "I-ANIMAL", "B-ACTION", "B-OBJECT", "I-OBJECT"]
    blocks = ("".join(f"{word} {tag}\n" for word, tag in zip(words, tags, strict=True)) for words in sentences)
    write_text(path, "\n".join(blocks))


def _write_spans_file(path, sentences):
    paragraphs = []
    for index, words in enumerate(sentences):
        context, is_answerable = format_sentence(words), index % 8 > 0
        answers = [{"text": words[2], "answer_start": context.index(words[2])}] if is_answerable else []
        question = f"Who {words[3] if is_answerable else 'hears'} a {words[5]}?"
        record = {"id": f"{path.stem}{index}", "question": question, "answers": answers, "is_impossible": not answers}
        paragraphs.append({"context": context, "qas": [record]})
    write_text(path, json.dumps({"version": "v2.0", "data": [{"title": "Animals", "paragraphs": paragraphs}]}))


def _write_multiple_choice_file(path, sentences):
    """The correct ending always has the first verb."""
    rows = []
    for index, words in enumerate(sentences):
        verbs = random.Random(index).sample(VERBS, len(VERBS))
        endings = [format_sentence([verb, *words[4:]]) for verb in verbs]
        rows.append((" ".join(words[:3]), *endings, verbs.index(VERBS[0])))
    write_table(path, ["context", "ending0", "ending1", "ending2", "ending3", "label"], rows)


def _write_translation_files(path, sentences):
    """The target language has the same words in reverse order."""
    sources = [(words[1], words[2], words[5]) for words in sentences]
    write_text(path.with_suffix(".en"), "".join(" ".join(words) + "\n" for words in sources))
    write_text(path.with_suffix(".de"), "".join(" ".join(reversed(words)) + " !\n" for words in sources))
