"""Token classification: each word's tag is predicted at its first token (Devlin et al. 2019, section 5.3)."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from bertjax.core.types import Array
from bertjax.data.labeled.examples import Prediction, TaggingExample, TextExample
from bertjax.data.labeled.tags import extract_entities
from bertjax.tasks.finetuning.processor import EncodedExample, PredictionResult, TaskProcessor, softmax
from bertjax.text.ragged import lengths_to_offsets
from bertjax.text.word_alignment import AlignedWords, align_words, find_word_spans


class TaggingWindow(NamedTuple):
    first_word: int  # The index, across all examples, of the first word that this window tags.
    positions_W: Array  # The sequence positions of the tagged words. Other words are context.


class TaggingProcessor(TaskProcessor):
    """Accepts a pre-split `TaggingExample` or a raw `TextExample`."""

    def encode_examples(self, examples: Sequence[TaggingExample | TextExample]) -> list[EncodedExample]:
        capacity = self.max_length - 2
        margin = capacity // 8  # Context tokens on each side, if the document needs more than one window.
        sentences = self._tokenize_words(examples)
        word_tokens = [
            word[: capacity - 2 * margin] or [self.tokenizer.unk_id] for words in sentences for word in words
        ]
        ids = [token_id for word in word_tokens for token_id in word]
        starts_W = lengths_to_offsets(np.array([len(word) for word in word_tokens], np.int64))
        sentence_offsets_N = lengths_to_offsets(np.array([len(words) for words in sentences], np.int64))

        encoded_examples = []
        for document in self._group_by_document(examples):
            offsets = sentence_offsets_N[document.start : document.stop + 1]
            begin, end = starts_W[offsets[[0, -1]]]
            for first, stop in pairwise(
                _find_window_boundaries(
                    starts_W, offsets, capacity if end - begin <= capacity else capacity - 2 * margin
                )
            ):
                left, right = max(begin, starts_W[first] - margin), min(end, starts_W[stop] + margin)
                encoded_examples.append(
                    EncodedExample(
                        (self.add_special_tokens(ids[left:right]),),
                        TaggingWindow(first, starts_W[first:stop] - left + 1),
                    )
                )
        return encoded_examples

    def _tokenize_words(self, examples: Sequence[TaggingExample | TextExample]) -> list[list[list[int]]]:
        """Return each word's token ids, as tokenized in running text, for every example."""
        prefix = "" if self.tokenizer.options.is_legacy else self.tokenizer.word_prefix
        aligned = self._align_raw_texts(examples)
        first_indices = {document.start for document in self._group_by_document(examples)}
        sentences = {
            index: [
                word if position == 0 and index in first_indices else prefix + word
                for position, word in enumerate(_join_words(example)[0])
            ]
            for index, example in enumerate(examples)
            if index not in aligned
        }
        distinct_words = list(dict.fromkeys(word for words in sentences.values() for word in words))
        ids_by_word = dict(zip(distinct_words, self.tokenizer.encode_labeled(distinct_words), strict=True))
        return [
            aligned[index].ids if index in aligned else [ids_by_word[word] for word in sentences[index]]
            for index in range(len(examples))
        ]

    def _align_raw_texts(self, examples: Sequence[TaggingExample | TextExample]) -> dict[int, AlignedWords]:
        """Map the index of each `TextExample` to its words and their tokens."""
        if self.tokenizer.options.is_legacy:
            return {}
        texts = {
            index: example.text for index, example in enumerate(examples) if not isinstance(example, TaggingExample)
        }
        return dict(zip(texts, align_words(self.tokenizer, list(texts.values())), strict=True))

    def _group_by_document(self, examples: Sequence[TaggingExample | TextExample]) -> Iterator[range]:
        def get_document_key(index: int) -> int:
            example = examples[index]
            return example.document if self.head.context and isinstance(example, TaggingExample) else -1 - index

        for _, group in groupby(range(len(examples)), get_document_key):
            indices = list(group)
            yield range(indices[0], indices[-1] + 1)

    def encode_targets(
        self, examples: Sequence[TaggingExample], encoded_examples: Sequence[EncodedExample]
    ) -> list[Array]:
        """Return the tag index at each word's first token, and -1 elsewhere."""
        tag_indices = {name: index for index, name in enumerate(self.head.labels)}
        tags_W = np.array([tag_indices[tag] for example in examples for tag in example.label or ()])
        targets = [np.full(len(encoded_example.sequences[0].ids), -1, np.int32) for encoded_example in encoded_examples]
        for target_L, (_, (first, positions_W)) in zip(targets, encoded_examples, strict=True):
            target_L[positions_W] = tags_W[first : first + len(positions_W)]
        return targets

    def decode_results(
        self,
        examples: Sequence[TaggingExample | TextExample],
        encoded_examples: Sequence[EncodedExample],
        logits: Sequence[Array],
    ) -> list[PredictionResult]:
        window_probabilities = (
            softmax(logits_LC[encoded_example.origin.positions_W])
            for encoded_example, logits_LC in zip(encoded_examples, logits, strict=True)
        )
        word_predictions = (
            (self.head.labels[probabilities_C.argmax()], probabilities_C.max())
            for probabilities_WC in window_probabilities
            for probabilities_C in probabilities_WC
        )
        results, aligned = [], self._align_raw_texts(examples)
        for index, example in enumerate(examples):
            words, text, spans = _join_words(example, aligned.get(index))
            tagged = [next(word_predictions) for _ in words]
            tags, entities = [tag for tag, _ in tagged], []
            for label, first, stop in extract_entities(tags):
                start, end = spans[first][0], spans[stop - 1][1]
                score = float(np.mean([probability for _, probability in tagged[first:stop]]))
                entities.append({"label": label, "text": text[start:end], "start": start, "end": end, "score": score})
            results.append({"entities": entities, "words": list(words), "tags": tags})
        return results

    def get_prediction(self, result: PredictionResult) -> Prediction:
        return tuple(result["tags"])


def _find_window_boundaries(starts_W: Array, sentence_offsets: Array, capacity: int) -> list[int]:
    """Return the word boundaries of windows of `capacity` tokens, splitting a sentence only if it is too long."""
    boundaries = [int(sentence_offsets[0])]
    while boundaries[-1] < sentence_offsets[-1]:
        furthest = np.searchsorted(starts_W, starts_W[boundaries[-1]] + capacity, "right") - 1
        sentence_boundary = sentence_offsets[np.searchsorted(sentence_offsets, furthest, "right") - 1]
        boundaries.append(int(sentence_boundary if sentence_boundary > boundaries[-1] else furthest))
    return boundaries


def _join_words(
    example: TaggingExample | TextExample, aligned: AlignedWords | None = None
) -> tuple[Sequence[str], str, list[tuple[int, int]]]:
    """Return the words, the text that contains them, and each word's character span."""
    if isinstance(example, TaggingExample):
        offsets = lengths_to_offsets(np.array([len(word) + 1 for word in example.words], np.int64)).tolist()
        return example.words, " ".join(example.words), [(start, stop - 1) for start, stop in pairwise(offsets)]
    spans = aligned.spans if aligned else find_word_spans(example.text)
    return [example.text[start:end] for start, end in spans], example.text, spans
