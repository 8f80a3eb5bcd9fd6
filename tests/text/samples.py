"""Synthetic text and a small vocabulary for tests."""

import random
import string

from bertjax.text.base import SPECIAL_TOKENS
from bertjax.text.tokenizer import WordPiece

WORDS = "the river bank cat dog sleeps runs under over bridge morning quickly green story people café".split()  # noqa: SIM905
LETTERS = string.ascii_lowercase + string.digits
PIECES = [
    *SPECIAL_TOKENS.values(),
    "[unused0]",
    *string.punctuation,
    *LETTERS,
    *(f"##{c}" for c in LETTERS),
    *WORDS,
    "中",
]
SCRIPTS = [
    "한국어 문장은 음절 그대로 남아야 합니다 ㅋㅋ",
    "हिंदी की मात्राएँ बची रहनी चाहिए",
    "น้ำและคำภาษาไทยต้องคงเดิม",
    "اللُّغَةُ العَرَبِيَّةُ جميلة",
    "tiếng việt có dấu và déjà über",
]


def small_tokenizer(**settings):
    return WordPiece(PIECES, **settings)


def made_up_documents(count, sentences=3, seed=0):
    """Distinct documents, each a list of sentences."""
    rng = random.Random(seed)
    return [
        [f"{' '.join(rng.choices(WORDS, k=rng.randint(3, 12))).capitalize()} w{index}x." for _ in range(sentences)]
        for index in range(count)
    ]


def stored_documents(store, splits=("train", "held_out")):
    """The ids of each document."""
    documents = []
    for split in (getattr(store, name) for name in splits):
        for index in range(split.document_count):
            start, end = split.get_document_bounds(index)
            documents.append(split.read_ranges(start, end - start).tolist())
    return documents
