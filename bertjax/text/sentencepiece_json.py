"""A SentencePiece tokenizer as the `tokenizer.json` that transformers reads."""

from dataclasses import replace
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from bertjax.core.config import require
from bertjax.text.sentencepiece import BLANK_PATTERN, WORD_START_MARKER, SentencePiece, import_sentencepiece

# Python lowercases a capital sigma according to its position in the word, and `tokenizers` does not.
_FINAL_SIGMA = r"\p{Cased}\p{Case_Ignorable}*\KΣ(?!\p{Case_Ignorable}*\p{Cased})"
_TEST_TEXTS = ("", "  The  café's\t中文, 😀 ΟΔΟΣ İ!\n", "{mask} a {mask}, b{sep}c ")


def to_tokenizer_json(tokenizer: SentencePiece) -> str:
    """Serialize `tokenizer`. Raises if transformers would produce different ids from the result."""
    require(not tokenizer.words, "transformers cannot match the words that were added to a SentencePiece vocabulary.")
    tokenizer = tokenizer.with_options(replace(tokenizer.options, split_special_tokens=False))
    import_sentencepiece()
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(tokenizer.model)
    backend = tokenizers.Tokenizer(_build_model(proto, tokenizer))
    backend.normalizer = _build_normalizer(proto.normalizer_spec, tokenizer.cased)
    scheme = "first" if proto.normalizer_spec.add_dummy_prefix else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        WORD_START_MARKER, scheme, split=proto.trainer_spec.split_by_whitespace
    )
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(WORD_START_MARKER, scheme)])
    specials = tokenizer.specials
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in specials.values()])
    backend.post_processor = tokenizer.make_post_processor()

    token_texts = [tokenizer.decode([index]) for index in tokenizer.regular_ids.tolist()]
    texts = [template.format_map(specials) for template in _TEST_TEXTS] + token_texts
    hf_encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    for text, expected_ids, hf_encoding in zip(
        texts, tokenizer.encode(texts, specials=True), hf_encodings, strict=True
    ):
        is_equivalent = expected_ids == hf_encoding.ids or has_tied_scores(proto, expected_ids, hf_encoding.ids)
        require(is_equivalent, f"transformers would split {text!r} differently from this SentencePiece vocabulary.")
    return backend.to_str()


def has_tied_scores(proto: Any, first_ids: list[int], second_ids: list[int]) -> bool:
    """Whether two segmentations tie up to rounding error, which the two libraries resolve differently."""
    spec, pieces = proto.trainer_spec, proto.pieces
    if spec.model_type != spec.UNIGRAM or max([*first_ids, *second_ids]) >= len(pieces):
        return False
    texts = {"".join(pieces[index].piece for index in ids) for ids in (first_ids, second_ids)}
    return (
        len(texts) == 1
        and abs(sum(pieces[i].score for i in first_ids) - sum(pieces[i].score for i in second_ids)) < 1e-3
    )


def _build_model(proto: Any, tokenizer: SentencePiece) -> models.Model:
    scores, spec = {piece.piece: piece.score for piece in proto.pieces}, proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        pieces = [(token, scores.get(token, 0.0)) for token in tokenizer.tokens]
        return models.Unigram(pieces, tokenizer.unk_id, spec.byte_fallback)
    # SentencePiece merges the adjacent pair with the highest score, so every binary split of a token is a merge.
    regular_tokens = {piece.piece for piece in proto.pieces if piece.type == piece.NORMAL}
    merges = [
        (piece[:index], piece[index:])
        for piece in sorted(regular_tokens, key=lambda piece: (-scores[piece], piece))
        for index in range(1, len(piece))
        if piece[:index] in regular_tokens and piece[index:] in regular_tokens
    ]
    unk_token = tokenizer.specials["unk"]
    return models.BPE(tokenizer.ids, merges, unk_token=unk_token, fuse_unk=True, byte_fallback=spec.byte_fallback)


def _build_normalizer(spec: Any, cased: bool) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = [normalizers.Replace(Regex(BLANK_PATTERN.pattern), " ")]
    if not cased:
        steps += [normalizers.Replace("İ", "i"), normalizers.Replace(Regex(_FINAL_SIGMA), "ς"), normalizers.Lowercase()]
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps += [
            normalizers.Replace(Regex(" {2,}"), " "),
            normalizers.Replace(Regex(rf"[ {WORD_START_MARKER}]+\z"), ""),
        ]
    return normalizers.Sequence(steps)
