"""Small tokenizer directories, in each way that a checkpoint declares its class and its tokens."""

import functools
import json
import re

import tokenizers
from text.samples import PIECES, SCRIPTS, WORDS, made_up_documents
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers

from bertjax.text.base import SPECIAL_TOKENS

MARKERS = ["[E1]", "[/E1]"]
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
ROLE_SETTINGS = {f"{role}_token": token for role, token in SPECIAL_TOKENS.items()}
GENERIC_SETTINGS = ROLE_SETTINGS | {"tokenizer_class": "PreTrainedTokenizerFast"}
TRAINING_TEXTS = [" ".join(document) for document in made_up_documents(30)] + SCRIPTS + ["[E1] </s>, 中文。"]
# Test texts are concatenations of these.
FRAGMENTS = [
    *WORDS[:6],
    *MARKERS,
    *SPECIAL_TOKENS.values(),
    *ROBERTA_TOKENS,
    *["[mask]", "[e1]", "covid", "COVID", "ent", "Ent", "new york", "##s", "s", "The", "Café", "[unused0]", "[BOS]"],
    *[" ", " ", " ", "  ", ". ", ". The ", ",", "''", "\n", "\t", "\xa0", "\x00", "\u0301", "\u200b", "\u2028"],
    *["中", "文。", "😀", "İ", "Σ", "ﬁ", "x" * 101],
]


def make_entry(content, **flags):
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"content": content} | defaults | flags


def make_decoder(*entries, first_id=None):
    return {(first_id or len(PIECES)) + index: entry for index, entry in enumerate(entries)}


def serialize(backend, added=(), pair="[CLS] $A [SEP] $B:1 [SEP]:1"):
    backend.add_tokens([AddedToken(**entry) for entry in added])
    cls, sep = pair.split()[0], pair.split()[2].removesuffix(":1")
    special_tokens = [(token, backend.token_to_id(token)) for token in (cls, sep)]
    backend.post_processor = processors.TemplateProcessing(f"{cls} $A {sep}", pair, special_tokens)
    return json.loads(backend.to_str())


def make_wordpiece_json(*added, lowercase=True, max_word=100, tokens=PIECES, **options):
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=max_word))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return serialize(backend, [*map(make_entry, SPECIAL_TOKENS.values()), *added], **options)


def make_byte_level_json(special_tokens, *added, **options):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(TRAINING_TEXTS, trainer)
    return serialize(backend, added, **options)


def make_unigram_json(special_tokens, pair, *, prepends_in_normalizer=False):
    pieces = ["▁", *sorted({*"".join(TRAINING_TEXTS)} - {" "}), *(f"▁{word}" for word in WORDS), "▁The", "中文"]
    vocabulary = [(token, 0.0) for token in special_tokens] + [
        (piece, -5 - index / 97) for index, piece in enumerate(pieces)
    ]
    backend = tokenizers.Tokenizer(models.Unigram(vocabulary, special_tokens.index("<unk>")))
    if prepends_in_normalizer:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    return serialize(backend, map(make_entry, special_tokens), pair)


def make_gpt_json():
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<unk>"], end_of_word_suffix="</w>", show_progress=False
    )
    backend.train_from_iterator(TRAINING_TEXTS, trainer)
    return json.loads(backend.to_str())


@functools.cache
def get_declarations():
    """By case name, the arguments of `write_tokenizer`."""
    marker_entries = [make_entry(marker) for marker in MARKERS]
    marker_ids = {marker: len(PIECES) + index for index, marker in enumerate(MARKERS)}
    word_entries = [make_entry(word, special=False, normalized=True) for word in ("covid", "new york")]
    roberta_pair, albert_tokens = "<s> $A </s> </s> $B </s>", ["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]"]
    roberta_settings = dict(
        zip(("cls_token", "pad_token", "sep_token", "unk_token", "mask_token"), ROBERTA_TOKENS, strict=True)
    )
    return {
        "bare": {},
        "tokenizer_json": {"tokenizer": make_wordpiece_json(*marker_entries, *word_entries)},
        "added_tokens": {"added_tokens": marker_ids | {"covid": len(PIECES) + 2}},
        "added_tokens_and_map": {
            "added_tokens": marker_ids,
            "special_tokens_map": {"additional_special_tokens": MARKERS},
        },
        "added_tokens_and_config": {
            "added_tokens": marker_ids,
            "tokenizer_config": {"additional_special_tokens": MARKERS},
        },
        "map_only": {
            "special_tokens_map": {"additional_special_tokens": ["[unused0]", *MARKERS], "bos_token": "[BOS]"}
        },
        "map_renames_role": {
            "special_tokens_map": {"sep_token": "[unused0]", "mask_token": {"content": "[MASK]", "normalized": True}}
        },
        "additional_special_tokens": {"tokenizer_config": {"additional_special_tokens": MARKERS}},
        "extra_special_tokens": {"tokenizer_config": {"extra_special_tokens": ["[unused0]", *MARKERS]}},
        "named_tokens": {"tokenizer_config": {"extra_special_tokens": {"start_token": "[E1]"}, "end_token": "[/E1]"}},
        "decoder": {"tokenizer_config": {"added_tokens_decoder": make_decoder(*marker_entries, *word_entries)}},
        "decoder_overrides_other_files": {
            "tokenizer_config": {
                "added_tokens_decoder": make_decoder(make_entry("[E1]", single_word=True, rstrip=True))
            },
            "tokenizer": make_wordpiece_json(*marker_entries),
            "special_tokens_map": {"additional_special_tokens": ["[unused0]"]},
        },
        "markers_that_are_words": {
            "tokenizer": make_wordpiece_json(make_entry("ent"), make_entry("covid", single_word=True, special=False))
        },
        "json_overrides_vocab_txt": {"tokenizer": make_wordpiece_json(tokens=[*PIECES[:5], *PIECES[:4:-1]])},
        "config_overrides_json": {
            "tokenizer": make_wordpiece_json(lowercase=False, max_word=200),
            "tokenizer_config": {"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False},
        },
        "json_overrides_config": {
            "tokenizer": make_wordpiece_json(lowercase=False, max_word=200, pair="[CLS] $A [SEP] [SEP]:1 $B:1 [SEP]:1"),
            "tokenizer_config": GENERIC_SETTINGS
            | {"do_lower_case": True, "model_input_names": ["input_ids", "token_type_ids"]},
        },
        "split_and_left_truncation": {
            "tokenizer": make_wordpiece_json(*marker_entries),
            "tokenizer_config": {"split_special_tokens": True, "truncation_side": "left"},
        },
        "distilbert_class": {"tokenizer_config": {"tokenizer_class": "DistilBertTokenizerFast"}},
        "mpnet_class": {"tokens": [*PIECES, *ROBERTA_TOKENS], "config": {"tokenizer_class": "MPNetTokenizer"}},
        "modernbert": {
            "config": {"model_type": "modernbert"},
            "tokenizer": make_byte_level_json(
                [*SPECIAL_TOKENS.values()],
                make_entry("[MASK]", lstrip=True),
                marker_entries[0],
                make_entry("  ", special=False, normalized=True),
                pair="[CLS] $A [SEP] $B [SEP]",
            ),
            "tokenizer_config": GENERIC_SETTINGS | {"extra_special_tokens": MARKERS},
        },
        "roberta": {
            "config": {"model_type": "roberta"},
            "tokenizer": make_byte_level_json(ROBERTA_TOKENS, pair=roberta_pair),
        },
        "roberta_class_with_prefix_space": {
            "tokenizer": make_byte_level_json(ROBERTA_TOKENS, make_entry("[E1]", rstrip=True), pair=roberta_pair),
            "tokenizer_config": {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": True},
        },
        "xlm_roberta": {
            "config": {"model_type": "xlm-roberta"},
            "tokenizer": make_unigram_json(ROBERTA_TOKENS, roberta_pair),
        },
        "albert_class": {
            "config": {"tokenizer_class": "AlbertTokenizer"},
            "tokenizer": make_unigram_json(albert_tokens, "[CLS] $A [SEP] $B:1 [SEP]:1"),
        },
        "generic_unigram": {
            "tokenizer": make_unigram_json(ROBERTA_TOKENS, roberta_pair, prepends_in_normalizer=True),
            "tokenizer_config": roberta_settings | {"tokenizer_class": "TokenizersBackend"},
        },
    }


def write_tokenizer(directory, tokens=PIECES, config=None, **json_files):
    directory.mkdir(exist_ok=True)
    if json_files.get("tokenizer", {}).get("model", {}).get("type", "WordPiece") == "WordPiece":
        (directory / "vocab.txt").write_text("".join(f"{token}\n" for token in tokens), "utf-8")
    for name, content in (json_files | {"config": {"model_type": "bert"} | (config or {})}).items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory


def flatten_line_breaks(text):
    """A document as `prepare` reads it."""
    return re.sub(r"\s*[\r\n]\s*", " ", text).strip()
