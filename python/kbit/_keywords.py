"""Turns keywords as Python users write them into the plain values that the native module takes."""

import json
import os
from collections.abc import Mapping
from typing import Any

from kbit import _log
from kbit._convert import as_plain
from kbit.errors import Error, KeywordError

ALIASES = {
    "activation_checkpointing": "gradient_checkpointing",
    "bnb_4bit_quant_type": "quant",
    "device_map": "device",
    "load_in_8bit": "quant",
    "max_new_tokens": "max_tokens",
    "max_seq_length": "max_length",
    "torch_dtype": "dtype",
    "use_bnb_nested_quant": "double_quant",
}
#: The native module's `max_length` for rows that may fill the model's context.
_WHOLE_ROWS = -1
WITHOUT_EFFECT = {"attn_implementation", "low_cpu_mem_usage", "trust_remote_code"}
_HINTS = {
    "do_sample": "set temperature, which is 0 for greedy decoding",
    "r": "did you mean lora_r?",
    "system": "start the messages with one whose role is system",
    "target_modules": "did you mean lora_target_modules?",
}
_TYPES = {"dtype", "compute_dtype", "output_dtype"}
_MODULE_LISTS = {"skip_modules", "keep_in_fp32", "lora_target_modules", "lora_modules_to_save"}
_OBJECTS = {
    "chat_template_kwargs",
    "lora_alpha_pattern",
    "lora_rank_pattern",
    "lr_scheduler_kwargs",
    "quantization_config",
}


def path_of(what: str, path: object) -> str:
    """The text of a path or a hub id."""
    if isinstance(path, str | os.PathLike) and isinstance(text := os.fspath(path), str):
        return checked_text(what, text)
    raise KeywordError(f"{what} takes a path or a name, not {type(path).__name__}")


def checked_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise KeywordError(f"{what} takes a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as failure:
        raise Error(f"{what} is not valid Unicode: {failure}") from None
    return text


def as_json(what: str, value: object) -> str:
    try:
        return json.dumps(value, default=as_plain)
    except (TypeError, ValueError) as failure:
        raise KeywordError(f"{what} cannot be written as JSON: {failure}") from None


def _plain_value(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return path_of(name, value)
    if name in _TYPES:
        spelled = getattr(value, "__name__", str(value)).removeprefix("torch.")
        return {"half": "float16", "float": "float32"}.get(spelled, spelled)
    if name in _OBJECTS and not isinstance(value, str):
        return as_json(name, value.to_dict() if hasattr(value, "to_dict") else value)
    if name in _MODULE_LISTS and isinstance(value, str):
        return value.replace(",", " ").split()
    if name in _MODULE_LISTS and isinstance(value, set | frozenset):
        return sorted(value)
    if name == "resume_from_checkpoint" and isinstance(value, bool):
        return "" if value else None
    return value


def native_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """Unknown names and wrong types are left for the native module to refuse."""
    keywords: dict[str, Any] = {}
    for spelled, value in given.items():
        if spelled in WITHOUT_EFFECT:
            _log.note(f"{spelled} has no effect here")
            continue
        if spelled in _HINTS:
            raise KeywordError(f"unknown keyword '{spelled}'; {_HINTS[spelled]}")
        if spelled == "load_in_8bit":
            value = "int8" if value else None
        name = ALIASES.get(spelled, spelled)
        if name != spelled and value is None:
            continue
        if value is not None:
            value = _plain_value(name, value)
        if keywords.get(name) is not None and value not in (None, keywords[name]):
            others = [key for key in given if ALIASES.get(key, key) == name]
            raise Error(f"{' contradicts '.join(others)}; drop one of the two")
        if keywords.get(name) is None:
            keywords[name] = value
    return keywords


def row_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """For training and scoring, where `max_length=None` means what it does in TRL."""
    keywords = native_keywords(given)
    if "max_length" in keywords and keywords["max_length"] is None:
        keywords["max_length"] = _WHOLE_ROWS
    return keywords
