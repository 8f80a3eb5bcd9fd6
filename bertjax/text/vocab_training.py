"""Trains a vocabulary on a sample of text, deterministically."""

import collections
import heapq
import io
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Mapping

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from bertjax.core.config import require
from bertjax.core.errors import ConfigError, DataError
from bertjax.text.base import SPECIAL_TOKENS
from bertjax.text.sentencepiece import SentencePiece, import_sentencepiece, normalize_text
from bertjax.text.wordpiece import MAX_WORD_LENGTH, WordPiece, split_words

SAMPLE_CHARACTER_COUNT = 30_000_000  # The default size of the training sample.
_PASSAGE_PATTERN = re.compile(r".{1,2000}(?:\s|\Z)|.{1,2000}", re.DOTALL)
_CHARACTER_COVERAGE = 0.9995  # The minimum fraction of the text covered by the alphabet, as in SentencePiece.
_MIN_CHARACTER_COVERAGE = 0.95
_MAX_UNSPACED_WORD_LENGTH = 1000
_PASSAGE_OVERHEAD = (
    50  # Python's memory overhead per passage, in characters, so that short lines cannot exhaust memory.
)


def sample_passages(texts: Iterable[str], character_count: int) -> list[str]:
    """About `character_count` characters of text, sampled uniformly from `texts` in one pass."""
    next_priority, size = random.Random(0).random, 0
    reservoir: list[tuple[float, str]] = []
    for text in texts:
        for passage in _PASSAGE_PATTERN.findall(text.strip()):
            heapq.heappush(reservoir, (next_priority(), passage))
            size += len(passage) + _PASSAGE_OVERHEAD
            while size > character_count and len(reservoir) > 1:
                size -= len(heapq.heappop(reservoir)[1]) + _PASSAGE_OVERHEAD
    return [passage for _, passage in sorted(reservoir)]


def train_wordpiece(passages: list[str], vocab_size: int, *, cased: bool, strip_accents: bool) -> WordPiece:
    normalizer = normalizers.BertNormalizer(True, True, strip_accents, not cased)
    words: collections.Counter[str] = collections.Counter()
    for chunk, count in collections.Counter(word for text in passages for word in text.split(" ")).items():
        for word in split_words(normalizer, chunk):
            words[word] += count

    # Thai and Lao put spaces between phrases, which BERT's limit on a word would turn into [UNK].
    overlong_character_count = sum(
        len(word) * count for word, count in words.items() if len(word) > MAX_WORD_LENGTH and not word.isascii()
    )
    max_word = (
        _MAX_UNSPACED_WORD_LENGTH
        if overlong_character_count > (1 - _CHARACTER_COVERAGE) * sum(map(len, passages))
        else MAX_WORD_LENGTH
    )

    alphabet = _build_alphabet(words, vocab_size, normalizer)
    alphabet_set = set(alphabet)
    trainable_words = {
        word: count for word, count in words.items() if len(word) <= max_word and alphabet_set.issuperset(word)
    }
    # The trainer assigns ids to ## characters in hash order and breaks ties by id. Fixed ids make it deterministic.
    initial_tokens = [*SPECIAL_TOKENS.values(), *sorted(alphabet)]
    backend = tokenizers.Tokenizer(models.WordPiece())
    backend.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    trainer = trainers.WordPieceTrainer(vocab_size=vocab_size, special_tokens=initial_tokens, show_progress=False)
    backend.train_from_iterator(_repeat_words(trainable_words), trainer)
    ids = backend.get_vocab(with_added_tokens=False)
    return WordPiece(sorted(ids, key=ids.__getitem__), cased=cased, strip_accents=strip_accents, max_word=max_word)


def train_sentencepiece(passages: list[str], vocab_size: int, *, model_type: str, cased: bool) -> SentencePiece:
    texts = [normalize_text(passage, cased) for passage in passages]
    character_counts = collections.Counter(itertools.chain.from_iterable(texts))
    del character_counts[" "]
    words = collections.Counter(word for text in texts for word in text.split())
    # One token is reserved for the word-start marker.
    selected = _select_characters(character_counts, dict.fromkeys(character_counts, 1), words, vocab_size - 1)
    coverage = sum(character_counts[character] for character in selected) / character_counts.total()
    model = io.BytesIO()
    try:
        import_sentencepiece().SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type=model_type,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=max(coverage, 0.98),  # The library's minimum.
            normalization_rule_name="identity",  # The default, NFKC, rewrites Thai vowels and Korean letters.
            max_sentence_length=2**14,
            num_threads=4,  # Fixed, because floating-point sums depend on how the text is split among threads.
            minloglevel=2,
            control_symbols=[SPECIAL_TOKENS["mask"]],
            **{f"{name}_id": index for index, name in enumerate(("pad", "unk", "bos", "eos"))},
            **{
                f"{name}_piece": token
                for name, token in zip(("pad", "unk", "bos", "eos"), SPECIAL_TOKENS.values(), strict=False)
            },
        )
    except (RuntimeError, ValueError) as error:
        raise ConfigError(
            f"SentencePiece cannot train {vocab_size} tokens on this text: {error} Change --size."
        ) from None
    return SentencePiece.from_model(model.getvalue(), cased)


def _build_alphabet(words: collections.Counter[str], size: int, normalizer: normalizers.Normalizer) -> list[str]:
    """The single-character tokens. A character that can occur inside a word also gets its ## form."""
    character_counts: collections.Counter[str] = collections.Counter()
    for word, count in words.items():
        for character in word:
            character_counts[character] += count
    form_counts = {
        character: 1 + (len(split_words(normalizer, f"a{character}")) == 1) for character in character_counts
    }
    return [
        token
        for character in _select_characters(character_counts, form_counts, words, size)
        for token in (character, f"##{character}")[: form_counts[character]]
    ]


def _select_characters(
    character_counts: collections.Counter[str],
    form_counts: Mapping[str, int],
    words: collections.Counter[str],
    size: int,
) -> list[str]:
    """The characters to include. A very rare one is included if the words competing for its ids are also rare."""
    if not character_counts:
        raise DataError("There is no text to learn a vocabulary from: every document is empty. Check --text.")
    counts = heapq.nlargest(size, words.values())
    rare_threshold = counts[-1] / 10 if len(counts) == size else 0
    selected, covered_count, token_count, total = [], 0, len(SPECIAL_TOKENS), character_counts.total()
    for character, count in sorted(character_counts.items(), key=lambda item: (-item[1], item[0])):
        token_count += form_counts[character]
        if token_count > size or (count < rare_threshold and covered_count >= _CHARACTER_COVERAGE * total):
            break
        selected.append(character)
        covered_count += count
    required_size = len(SPECIAL_TOKENS) + sum(form_counts.values())
    require(
        covered_count >= _MIN_CHARACTER_COVERAGE * total,
        f"--size {size} is too small to spell this text, whose characters alone need "
        f"{required_size:,} tokens. Increase it.",
    )
    return selected


def _repeat_words(counts: Mapping[str, int]) -> Iterator[str]:
    """The trainer takes text, not counts."""
    for word, count in counts.items():
        for offset in range(0, count, 1000):
            yield f"{word} " * min(1000, count - offset)
