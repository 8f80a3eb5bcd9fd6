"""Word-level tokenizers, with one id per word, for the models that predate BERT.

They are WordPiece vocabularies without ## tokens: a word is either one token or [UNK]. So they are saved and loaded
like any other. Words are split as in BERT, with each punctuation mark and ideograph separate.
"""

import collections
from collections.abc import Iterable

from tokenizers import normalizers

from bertjax.core.errors import DataError
from bertjax.text.base import SPECIAL_TOKENS, replace_lone_surrogates
from bertjax.text.wordpiece import MAX_WORD_LENGTH, WordPiece, split_words


def make_word_tokenizer(words: Iterable[str], *, cased: bool = False) -> WordPiece:
    """The special tokens, and then `words` in order."""
    return WordPiece([*SPECIAL_TOKENS.values(), *words], cased=cased, strip_accents=False)


def count_words(texts: Iterable[str], *, cased: bool = False) -> collections.Counter[str]:
    chunk_counts: collections.Counter[str] = collections.Counter()
    for text in texts:
        chunk_counts.update(text.split(" "))
    normalizer = normalizers.BertNormalizer(True, True, False, not cased)
    counts: collections.Counter[str] = collections.Counter()
    for chunk, count in chunk_counts.items():
        for word in split_words(normalizer, replace_lone_surrogates(chunk)):
            counts[word] += count
    return counts


def select_frequent_words(counts: collections.Counter[str], vocab_size: int, min_count: int = 1) -> list[str]:
    """The most frequent words, for at most `vocab_size` ids. Ties break alphabetically, independent of text order."""
    candidates = [word for word, count in counts.items() if count >= min_count and len(word) <= MAX_WORD_LENGTH]
    if not candidates:
        raise DataError(
            f"No word occurs {min_count} or more times in this text, so it has no vocabulary. Provide more text."
        )
    return sorted(candidates, key=lambda word: (-counts[word], word))[: max(vocab_size - len(SPECIAL_TOKENS), 1)]


def train_word_tokenizer(
    texts: Iterable[str], vocab_size: int, *, cased: bool = False, min_count: int = 1
) -> WordPiece:
    """A tokenizer of at most `vocab_size` ids, for the most frequent words of `texts`."""
    return make_word_tokenizer(
        select_frequent_words(count_words(texts, cased=cased), vocab_size, min_count), cased=cased
    )
