"""The functions that write files."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Unpack

from kbit import _native
from kbit._data import files_of, path_of
from kbit._keywords import native_keywords
from kbit._model import Model
from kbit._rewards import reward_functions
from kbit.errors import KeywordError
from kbit.options import ExportOptions, MergeOptions, QuantizeOptions, StrPath, TrainOptions
from kbit.results import ExportResult, LogEntry, MergeResult, QuantizeResult, TrainResult


def train(
    model: Model | StrPath,
    data: Any,
    output_dir: StrPath,
    *,
    callback: Callable[[LogEntry], object] | None = None,
    **options: Unpack[TrainOptions],
) -> TrainResult:
    """Trains a LoRA adapter, and writes it to `output_dir` in PEFT's format.

    `model` is a name, or a loaded model, whose weights are then shared and not modified.
    `data` is a path, a list of paths, a hub id, a list of dicts, a `datasets.Dataset` or a data
    frame; or None with `datasets`. `callback` is given each new entry of the history. If it raises,
    or on Ctrl-C, a checkpoint is saved for `resume_from_checkpoint=True`.
    """
    folder = path_of("output_dir", output_dir)
    if callback is not None and not callable(callback):
        raise KeywordError(f"callback takes a function, not {type(callback).__name__}")
    with (
        files_of("data", data) as files,
        reward_functions(options) as (named, functions),
        native_keywords("TrainOptions", named) as keywords,
        model._locked()
        if isinstance(model, Model)
        else nullcontext(path_of("model", model)) as base,
    ):
        fields = _native.train(
            base, files, folder, keywords, functions, callback or (lambda entry: None)
        )
    return TrainResult(folder, **fields)


def quantize(
    model: StrPath, output_dir: StrPath, **options: Unpack[QuantizeOptions]
) -> QuantizeResult:
    """Writes a quantized checkpoint, without loading the whole model."""
    names = path_of("model", model), path_of("output_dir", output_dir)
    with native_keywords("QuantizeOptions", options) as keywords:
        return QuantizeResult(**_native.quantize(*names, keywords))


def merge(model: StrPath, output_dir: StrPath, **options: Unpack[MergeOptions]) -> MergeResult:
    """Writes an adapter and its base as one checkpoint. Without an adapter, it dequantizes."""
    names = path_of("model", model), path_of("output_dir", output_dir)
    with native_keywords("MergeOptions", options) as keywords:
        return MergeResult(**_native.merge(*names, keywords))


def export(model: StrPath, output_file: StrPath, **options: Unpack[ExportOptions]) -> ExportResult:
    """Writes a model or a fine-tune as a GGUF file for llama.cpp, and a Modelfile for Ollama."""
    names = path_of("model", model), path_of("output_file", output_file)
    with native_keywords("ExportOptions", options) as keywords:
        return ExportResult(**_native.export(*names, keywords))
