"""What a tokenizer's settings files declare, resolved with the precedence of transformers' `AutoTokenizer`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bertjax.core.errors import DataError
from bertjax.core.files import read_json
from bertjax.core.hub import has_file
from bertjax.text.base import TOKENIZER_CONFIG_FILE, VERSION
from bertjax.text.input_options import LEGACY_KEY, InputOptions
from bertjax.text.tokenizer_classes import CLASS_BY_MODEL_TYPE, GENERIC, get_default_tokens, get_family

AddedTokens = dict[str, dict[str, Any]]  # By content, the entries of "added_tokens" in a tokenizer.json.
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # In the order that transformers adds them.


class Declarations:
    """The settings files next to the vocabulary file `path`. They are ignored if `has_settings` is false."""

    def __init__(self, path: Path, *, has_settings: bool) -> None:
        self.path, self.has_settings = path, has_settings
        self.settings = self._read_file(TOKENIZER_CONFIG_FILE)
        if self.settings.get("bertjax_version", VERSION) > VERSION:
            raise DataError(f"{path.parent} was saved by a newer bertjax. Upgrade with `pip install -U bertjax`.")
        # transformers keeps unknown settings when it saves a tokenizer again, and adds "backend".
        self.is_from_bertjax = "bertjax_version" in self.settings and "backend" not in self.settings
        self.model_config = {} if self.is_from_bertjax else self._read_file("config.json")
        self.json_path = path if path.suffix == ".json" else path.with_name("tokenizer.json")

    @cached_property
    def tokenizer_json(self) -> dict[str, Any]:
        return read_json(self.path) if self.path == self.json_path else self._read_file(self.json_path.name)

    @cached_property
    def class_name(self) -> str:
        """The class that transformers builds, without "Tokenizer", or the model type if bertjax knows none for it."""
        model_type = self.model_config.get("model_type", "bert")
        auto_map = self.settings.get("auto_map") or {}
        if model_type == "modernbert":
            return GENERIC
        if isinstance(auto_map, list) or "AutoTokenizer" in auto_map:
            return "custom code (auto_map)"
        if name := self.settings.get("tokenizer_class") or self.model_config.get("tokenizer_class"):
            return name.removesuffix("Fast").removesuffix("Tokenizer")
        if self.model_config:
            return CLASS_BY_MODEL_TYPE.get(model_type, f"that of model_type={model_type}")
        return "Bert" if "do_lower_case" in self.settings else GENERIC

    @cached_property
    def family(self) -> str | None:
        """The first of the classes that give the same ids, or None if bertjax has no equivalent."""
        family = get_family(self.class_name)
        return "Bert" if family == GENERIC and not self.tokenizer_json else family

    @cached_property
    def _token_settings(self) -> dict[str, Any]:
        """The class's defaults, tokenizer_config.json, and special_tokens_map.json where that still applies."""
        settings = get_default_tokens(self.family) | self.settings
        if "additional_special_tokens" in settings and not settings.get("extra_special_tokens"):
            settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
        if "added_tokens_decoder" in settings:
            return settings
        for key, value in self._read_file("special_tokens_map.json").items():
            if key == "extra_special_tokens" and isinstance(value, list):
                value = [*(settings.get(key) or []), *value]
            elif key.endswith("_token") and isinstance(value, dict):
                value = value | {"special": True}
            settings[key] = value
        return settings

    @cached_property
    def _tokens_by_id(self) -> dict[int, dict[str, Any]]:
        """`added_tokens_decoder`, or without it added_tokens.json and the added tokens of tokenizer.json."""
        settings = self._token_settings
        if "added_tokens_decoder" in settings:
            return {int(token_id): token for token_id, token in settings["added_tokens_decoder"].items()}
        extra_tokens = settings.get("extra_special_tokens")
        special_tokens = (
            {_make_entry(token)["content"] for token in extra_tokens} if isinstance(extra_tokens, list) else set()
        )
        special_tokens |= set(map(self.get_role_token, _ROLES))
        return {
            token_id: {"content": content, "special": content in special_tokens}
            for content, token_id in self._read_file("added_tokens.json").items()
        } | {token["id"]: token for token in self.tokenizer_json.get("added_tokens", [])}

    def get_tokens_with_ids(self) -> list[str]:
        """The added tokens whose id a file declares."""
        json_tokens = self.tokenizer_json.get("added_tokens", []) if self.family == GENERIC else []
        return [token["content"] for token in (*self._tokens_by_id.values(), *json_tokens)]

    def get_role_token(self, role: str) -> str | None:
        token = self._token_settings.get(f"{role}_token")
        return token["content"] if isinstance(token, dict) else token

    def resolve_added_tokens(self, vocabulary: Mapping[str, int]) -> AddedTokens:
        """Every token that is matched before the model with `vocabulary` sees the text, in the order of addition.

        Raises:
            DataError: transformers would give a token another id than the files declare.
        """
        settings, json_tokens = self._token_settings, self.tokenizer_json.get("added_tokens", [])
        extra_tokens = settings.get("extra_special_tokens", settings.get("additional_special_tokens")) or []
        named_tokens = [settings.get(f"{role}_token") for role in _ROLES]
        named_tokens += [token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str)]
        if isinstance(extra_tokens, dict):
            named_tokens, extra_tokens = [*named_tokens, *extra_tokens.values()], []
        named_entries = [_make_entry(token) | {"special": True} for token in named_tokens if token]
        named_contents = {entry["content"] for entry in named_entries}

        # Other classes rebuild the tokenizer, and take from tokenizer.json only the tokens in `_tokens_by_id`.
        added = {token["content"]: _make_entry(token) for token in json_tokens if self.family == GENERIC}
        for token_id, token in sorted(self._tokens_by_id.items()):
            entry = _make_entry(token) | {"id": token_id}
            if entry != added.get(entry["content"]):
                added[entry["content"]] = entry | {"special": entry["special"] or entry["content"] in named_contents}
        for entry in [*named_entries, *map(_make_entry, extra_tokens)]:
            added.setdefault(entry["content"], entry)
        self._assign_ids(added, vocabulary)
        return added

    def _assign_ids(self, added: AddedTokens, vocabulary: Mapping[str, int]) -> None:
        next_id, max_id = len(vocabulary), max(vocabulary.values())
        for content, entry in added.items():
            token_id = vocabulary.get(content, next_id)
            if entry.setdefault("id", token_id) != token_id or (content not in vocabulary and token_id <= max_id):
                raise DataError(
                    f"In {self.path.parent}, transformers gives the added token {content!r} the id {token_id}, but "
                    f"its declared id is {entry['id']!r} and the vocabulary's ids reach {max_id}. Remove the gap or "
                    "the duplicate among the ids, or write the token into the vocabulary at its declared id."
                )
            next_id += content not in vocabulary

    def make_input_options(self, template: InputOptions) -> InputOptions:
        """`template` with the settings that apply to it."""
        if self.settings.get(LEGACY_KEY) or self._is_in_legacy_finetuning_run():
            return InputOptions(is_legacy=True)
        truncation = self.tokenizer_json.get("truncation") or {}
        side = self.settings.get("truncation_side", truncation.get("direction", "right").lower())
        if side not in ("left", "right"):
            raise DataError(f"{self.path.parent} has truncation_side={side!r}. It must be 'left' or 'right'.")
        # The tokenizer of another architecture lacks token types only because that architecture does.
        is_bert_model = self.model_config and self.model_config.get("model_type", "bert") == "bert"
        returns_token_types = not is_bert_model or (self.family == "Bert" and self.class_name != "DistilBert")
        if (is_bert_model or self.is_from_bertjax) and "model_input_names" in self.settings:
            returns_token_types = "token_type_ids" in self.settings["model_input_names"]
        return replace(
            template,
            first_segment_separators=template.first_segment_separators if returns_token_types else None,
            split_special_tokens=bool(self.settings.get("split_special_tokens")),
            truncation_side=side,
        )

    def _is_in_legacy_finetuning_run(self) -> bool:
        """A legacy run's weights were trained on the legacy encoding, so prediction and resuming must use it."""
        if not self.is_from_bertjax or "split_special_tokens" in self.settings or self.path.parent.name != "vocab":
            return False
        run_config = self.path.parent.with_name("config.json")
        return run_config.is_file() and "head" in read_json(run_config).get("task", {})

    def _read_file(self, filename: str) -> dict[str, Any]:
        path = self.path.with_name(filename)
        return read_json(path) if self.has_settings and has_file(path) else {}


def _make_entry(token: str | Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults of `tokenizers.AddedToken`. A bare string is a special token."""
    fields: Mapping[str, Any] = {"content": token, "special": True} if isinstance(token, str) else token
    is_special = bool(fields.get("special"))
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not is_special}
    flags = {name: bool(fields.get(name, default)) for name, default in defaults.items()}
    return {name: fields[name] for name in ("id", "content") if name in fields} | flags | {"special": is_special}
