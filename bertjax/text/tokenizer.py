"""Loads a tokenizer from a file, directory or hub model. Raises unless it reproduces the ids of transformers."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from bertjax.core.config import require
from bertjax.core.errors import BertjaxError, DataError
from bertjax.core.files import PathLike
from bertjax.core.hub import has_file, resolve_model_directory
from bertjax.text.base import (
    ROBERTA_SPECIAL_TOKENS,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG_FILE,
    Encoding,
    Tokenizer,
    has_uppercase,
)
from bertjax.text.declarations import AddedTokens, Declarations
from bertjax.text.gpt_bpe import GptBpe
from bertjax.text.hf_tokenizer import HfTokenizer
from bertjax.text.input_options import InputOptions, read_template
from bertjax.text.sentencepiece import MODEL_FILES, SentencePiece
from bertjax.text.tokenizer_classes import GENERIC, MODEL_BY_FAMILY, build_steps, get_model_type
from bertjax.text.wordpiece import MAX_WORD_LENGTH, WordPiece

__all__ = ["Encoding", "HfTokenizer", "SentencePiece", "Tokenizer", "WordPiece", "load_tokenizer"]

VOCABULARY_FILES = ("vocab.txt", *MODEL_FILES, "tokenizer.json")
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    TOKENIZER_CONFIG_FILE,
    "added_tokens.json",
    "special_tokens_map.json",
    "config.json",
]
_GENERIC_ADVICE = (
    f'To follow its tokenizer.json as it is, set "tokenizer_class": "TokenizersBackend" in {TOKENIZER_CONFIG_FILE}.'
)


def load_tokenizer(source: PathLike | Tokenizer, *, cased: bool | None = None) -> Tokenizer:
    """Load a tokenizer from a vocabulary file, a directory or a hub model.

    Args:
        source: A path or hub name. A directory may be the output of `vocab`, a token store, a run or a Hugging Face
            model. A `Tokenizer` is returned unchanged.
        cased: Whether a vocabulary without settings is cased; inferred by default. Must agree with saved settings.
    """
    tokenizer = source if isinstance(source, Tokenizer) else _load_from_source(os.fspath(source), cased)
    require(
        cased in (None, tokenizer.cased),
        f"The vocabulary {source} is {'cased' if tokenizer.cased else 'uncased'} by its own settings. "
        "Omit --cased, or choose another vocabulary.",
    )
    return tokenizer


def _find_vocabulary(source: str) -> Path:
    directory = resolve_model_directory(source, TOKENIZER_FILES)
    paths = [parent / name for parent in (directory, directory / "vocab") for name in VOCABULARY_FILES]
    if path := next(filter(Path.is_file, paths), None) or next(filter(has_file, paths), None):
        return path
    raise DataError(
        f"{source} holds no vocabulary ({', '.join(VOCABULARY_FILES)}). Give a model's or a run's directory, "
        "or train one with `bertjax vocab`."
    )


def _load_from_source(source: str, cased: bool | None) -> Tokenizer:
    is_file = Path(source).expanduser().is_file()
    path = Path(source).expanduser() if is_file else _find_vocabulary(source)
    try:
        # Settings apply only to the standard file names, not to other vocabulary files in the same directory.
        declarations = Declarations(path, has_settings=path.name in VOCABULARY_FILES)
        if "do_lower_case" in declarations.settings:
            cased = not declarations.settings["do_lower_case"]
        tokenizer = _build_tokenizer(declarations, cased, is_file=is_file)
        return tokenizer.with_options(declarations.make_input_options(tokenizer.options))
    except BertjaxError:
        raise
    except Exception as error:  # `tokenizers` raises the base class.
        raise DataError(
            f"Cannot read the vocabulary {path} ({type(error).__name__}: {error}). "
            "Give a UTF-8 vocab.txt, a tokenizer.json or a SentencePiece .model file."
        ) from None


def _build_tokenizer(declarations: Declarations, cased: bool | None, *, is_file: bool) -> Tokenizer:
    path, family, tokenizer_json = declarations.path, declarations.family, declarations.tokenizer_json
    if path.suffix == ".model":
        is_raw_model = not tokenizer_json and family == "Bert"
        is_usable_alone = is_file and not (family and tokenizer_json)
        if declarations.is_from_bertjax or is_raw_model or is_usable_alone:
            model = SentencePiece.from_file(path, is_from_bertjax=declarations.is_from_bertjax, cased=cased)
            if is_usable_alone or not _get_other_tokens(declarations, model):
                return model
    if family is None:
        raise DataError(
            f"The tokenizer class of {path.parent} is {declarations.class_name}, whose ids bertjax cannot reproduce. "
            "Choose another model or vocabulary."
        )
    if tokenizer_json and GptBpe.matches_json(tokenizer_json):
        tokenizer = GptBpe(tokenizer_json)
        if other_tokens := _get_other_tokens(declarations, tokenizer):
            raise DataError(f"{path.parent} adds {other_tokens[0]!r} to GPT's vocabulary, which bertjax cannot extend.")
        return tokenizer
    if not tokenizer_json and (path.suffix == ".model" or family not in ("Bert", "MPNet")):
        raise DataError(
            f"{path.parent} has no tokenizer.json, and transformers gives other ids than {path.name} alone does. "
            "Load the tokenizer with transformers' AutoTokenizer, and write that file with save_pretrained."
        )
    if family in ("Bert", "MPNet") or (family == GENERIC and _is_bert_wordpiece(tokenizer_json)):
        return _build_wordpiece(declarations, cased, prefers_file=is_file or declarations.is_from_bertjax)
    return _build_pipeline(declarations)


def _get_other_tokens(declarations: Declarations, tokenizer: Tokenizer) -> list[str]:
    """The added tokens other than the five special tokens of `tokenizer`."""
    return [
        token for token in declarations.resolve_added_tokens(tokenizer.ids) if token not in tokenizer.specials.values()
    ]


def _is_bert_wordpiece(tokenizer_json: Mapping[str, Any]) -> bool:
    normalizer, pre_tokenizer = (tokenizer_json.get(step) or {} for step in ("normalizer", "pre_tokenizer"))
    return (
        (normalizer.get("type"), pre_tokenizer.get("type")) == ("BertNormalizer", "BertPreTokenizer")
        and normalizer.get("clean_text", True)
        and get_model_type(tokenizer_json) == "WordPiece"
        and tokenizer_json["model"].get("continuing_subword_prefix") == "##"
    )


def _resolve_specials(declarations: Declarations, vocabulary: Collection[str]) -> dict[str, str]:
    specials = {
        role: declarations.get_role_token(role)
        or next(filter(vocabulary.__contains__, (token, ROBERTA_SPECIAL_TOKENS[role])), token)
        for role, token in SPECIAL_TOKENS.items()
    }
    if missing := [token for token in specials.values() if token not in vocabulary]:
        raise DataError(
            f"The vocabulary {declarations.path} lacks {', '.join(missing)}. Append each to the vocabulary."
        )
    return specials


def _resolve_template(declarations: Declarations, cls_id: int, sep_id: int) -> InputOptions:
    if declarations.family != GENERIC:
        return InputOptions() if declarations.family in ("Bert", "Albert") else InputOptions(2, None)
    template = read_template(declarations.tokenizer_json.get("post_processor"), cls_id, sep_id)
    if template is None and (declarations.model_config or not _is_bert_wordpiece(declarations.tokenizer_json)):
        raise DataError(f"The post_processor of {declarations.json_path} does not put a text between [CLS] and [SEP].")
    return template or InputOptions()


def _build_pipeline(declarations: Declarations) -> HfTokenizer:
    tokenizer_json, family = declarations.tokenizer_json, declarations.family
    if family != GENERIC and MODEL_BY_FAMILY.get(str(family)) != get_model_type(tokenizer_json):
        raise _make_class_conflict_error(declarations)
    vocabulary = tokenizer_json["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {token: token_id for token_id, (token, _) in enumerate(vocabulary)}
    added = declarations.resolve_added_tokens(vocabulary)
    ids = vocabulary | {token: entry["id"] for token, entry in added.items()}
    specials = _resolve_specials(declarations, ids)
    cls, sep = ((specials[role], ids[specials[role]]) for role in ("cls", "sep"))
    template = _resolve_template(declarations, cls[1], sep[1])

    overrides: dict[str, Any] = {}
    if family != GENERIC:
        if family == "XLMRoberta" and [declarations.get_role_token(role) for role in ("bos", "eos")] != [
            cls[0],
            sep[0],
        ]:
            raise DataError(
                f"In {declarations.path.parent}, bos_token and eos_token must equal cls_token and sep_token."
            )
        overrides = build_steps(str(family), tokenizer_json, declarations.settings)
        overrides["post_processor"] = json.loads(template.make_post_processor(cls, sep).__getstate__())
    # `HfTokenizer` adds the five special tokens. It fingerprints the file's text, so rewrite that only if needed.
    json_tokens = {entry["content"]: entry for entry in tokenizer_json.get("added_tokens", [])}
    if overrides or any(
        entry != json_tokens.get(token) and not _is_implied(entry, specials, vocabulary, json_tokens)
        for token, entry in added.items()
    ):
        overrides["added_tokens"] = list(added.values())
    content = (
        json.dumps(tokenizer_json | overrides, ensure_ascii=False)
        if overrides
        else declarations.json_path.read_text("utf-8-sig")
    )
    return HfTokenizer(content, specials, declarations.make_input_options(template))


def _is_implied(
    entry: Mapping[str, Any], specials: Mapping[str, str], vocabulary: Collection[str], json_tokens: AddedTokens
) -> bool:
    token, has_flags = entry["content"], any(entry[name] for name in ("single_word", "lstrip", "rstrip", "normalized"))
    return token in specials.values() and token in vocabulary and token not in json_tokens and not has_flags


def _build_wordpiece(declarations: Declarations, cased: bool | None, *, prefers_file: bool) -> Tokenizer:
    tokenizer_json = declarations.tokenizer_json
    if tokenizer_json and not _is_bert_wordpiece(tokenizer_json):
        raise _make_class_conflict_error(declarations)
    tokens, vocabulary = _read_wordpiece_vocabulary(declarations, prefers_file=prefers_file)
    added = declarations.resolve_added_tokens(vocabulary)
    appended = [token for token in added if token not in vocabulary]
    tokens_by_id = dict(enumerate(tokens)) | {added[token]["id"]: token for token in appended}
    tokens = [tokens_by_id.get(token_id, f"[unused{token_id}]") for token_id in range(max(tokens_by_id) + 1)]
    # transformers appends a special token that no file gives an id, which no weights can have been trained with.
    specials = _resolve_specials(declarations, {*vocabulary, *declarations.get_tokens_with_ids()})

    tokenizer = WordPiece(tokens, specials=specials, added=added, **_resolve_normalization(declarations, tokens, cased))
    tokenizer = tokenizer.with_options(_resolve_template(declarations, tokenizer.cls_id, tokenizer.sep_id))
    if any(tokenizer.can_match_as_subword(token, added[token]) for token in appended):
        content = tokenizer.serialize_json(vocabulary, added)
        return HfTokenizer(content, specials, tokenizer.options)
    return tokenizer


def _read_wordpiece_vocabulary(declarations: Declarations, *, prefers_file: bool) -> tuple[list[str], dict[str, int]]:
    """The tokens by id, and the ids by token. transformers reads tokenizer.json before vocab.txt."""
    path, json_vocabulary = declarations.path, declarations.tokenizer_json.get("model", {}).get("vocab")
    if path.suffix not in (".json", ".model"):
        # Not splitlines: an entry may be U+2028, and an id is a line number.
        tokens = path.read_text("utf-8-sig").rstrip("\n").split("\n")
        if not (declarations.is_from_bertjax or json_vocabulary):  # `tokenizers` ignores whitespace after an entry.
            tokens = [token.rstrip() if token.rstrip() not in ("", "##") else token for token in tokens]
        vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
        if prefers_file or json_vocabulary in (None, vocabulary):
            return tokens, vocabulary
    tokens_by_id = {token_id: token for token, token_id in json_vocabulary.items()}
    if max(tokens_by_id) >= 2 * len(tokens_by_id):
        raise DataError(
            f"The vocabulary {path} has a wide gap in its ids, which reach {max(tokens_by_id):,}. Restore it."
        )
    return [
        tokens_by_id.get(token_id, f"[unused{token_id}]") for token_id in range(max(tokens_by_id) + 1)
    ], json_vocabulary


def _resolve_normalization(declarations: Declarations, tokens: list[str], cased: bool | None) -> dict[str, Any]:
    """Arguments of `WordPiece`."""
    settings, normalizer = declarations.settings, declarations.tokenizer_json.get("normalizer")
    if normalizer and declarations.family == GENERIC:
        return {
            "cased": not normalizer["lowercase"],
            "strip_accents": normalizer.get("strip_accents"),
            "split_chinese": normalizer.get("handle_chinese_chars", True),
            "max_word": declarations.tokenizer_json["model"].get("max_input_chars_per_word", MAX_WORD_LENGTH),
        }
    if cased is None:
        cased = not normalizer["lowercase"] if normalizer else has_uppercase(tokens)
        if cased and (declarations.model_config or "tokenizer_class" in settings):
            raise DataError(
                f"The vocabulary of {declarations.path.parent} is cased, but transformers lower-cases its input "
                'because do_lower_case is not set. In a copy, put "do_lower_case": false or true into '
                f"{TOKENIZER_CONFIG_FILE}, as the model was trained."
            )
    return {
        "cased": cased,
        "strip_accents": settings.get("strip_accents"),
        "split_chinese": settings.get("tokenize_chinese_chars", True),
    }


def _make_class_conflict_error(declarations: Declarations) -> DataError:
    return DataError(
        f"{declarations.json_path} has other steps than its tokenizer class, {declarations.class_name}, "
        f"which transformers would use. {_GENERIC_ADVICE}"
    )
