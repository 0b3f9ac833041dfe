"""The functions that train, compare and convert models."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal, Unpack, overload

from kbit import _native
from kbit._data import files_of, path_of, with_splits
from kbit._keywords import native_keywords, whole_number
from kbit._model import Model
from kbit._peft import with_peft_config
from kbit._rewards import reward_functions
from kbit.errors import KeywordError, StopTraining
from kbit.options import (
    CompareOptions,
    ExportOptions,
    MergeOptions,
    QuantizeOptions,
    StrPath,
    TrainOptions,
)
from kbit.results import (
    Evaluation,
    ExportResult,
    LogEntry,
    MergeResult,
    QuantizeResult,
    TrainingPreview,
    TrainResult,
)


@overload
def train(
    model: Model | StrPath,
    data: Any,
    output_dir: StrPath,
    *,
    callback: Callable[[LogEntry], object] | None = None,
    peft_config: Any = None,
    dry_run: Literal[False] = False,
    **options: Unpack[TrainOptions],
) -> TrainResult: ...
@overload
def train(
    model: Model | StrPath,
    data: Any,
    output_dir: StrPath | None = None,
    *,
    callback: Callable[[LogEntry], object] | None = None,
    peft_config: Any = None,
    dry_run: Literal[True],
    preview: int = 2,
    **options: Unpack[TrainOptions],
) -> TrainingPreview: ...
def train(
    model: Model | StrPath,
    data: Any,
    output_dir: StrPath | None = None,
    *,
    callback: Callable[[LogEntry], object] | None = None,
    peft_config: Any = None,
    dry_run: bool = False,
    preview: int = 2,
    **options: Any,
) -> TrainResult | TrainingPreview:
    """Trains a LoRA adapter, and writes it to `output_dir` in PEFT's format.

    `model` is a name, or a loaded model, whose weights are then shared and not modified.
    `data` is a path, a hub id, a list of dicts, a `datasets.Dataset`, a data frame, a list of paths
    or of tables, or a `DatasetDict`; or None with `datasets`. `peft_config` is PEFT's `LoraConfig`.
    `callback` is given each new entry of the history. If it raises, or on Ctrl-C, a checkpoint is
    saved for `resume_from_checkpoint=True`. Raising `kbit.StopTraining` instead ends the run with a
    finished adapter. `dry_run=True` trains nothing, and returns the plan with `preview` examples.
    """
    if not isinstance(dry_run, bool):
        raise KeywordError(f"dry_run takes True or False, not {dry_run!r}")
    folder = "" if dry_run and output_dir is None else path_of("output_dir", output_dir)
    examples = whole_number("preview", preview, 0) if dry_run else -1
    data, options = with_splits(data, with_peft_config(options, peft_config))
    if callback is not None and not callable(callback):
        raise KeywordError(f"callback takes a function, not {type(callback).__name__}")

    def asks_to_stop(entry: LogEntry) -> bool:
        try:
            if callback is not None:
                callback(entry)
        except StopTraining:
            return True
        return False

    with (
        files_of("data", data) as files,
        reward_functions(options) as (named, functions),
        native_keywords("TrainOptions", named) as keywords,
        model._locked()
        if isinstance(model, Model)
        else nullcontext(path_of("model", model)) as base,
    ):
        fields = _native.train(base, files, folder, keywords, functions, asks_to_stop, examples)
    return TrainingPreview(**fields) if dry_run else TrainResult(folder, **fields)


@overload
def evaluate(models: StrPath, data: Any, **options: Unpack[CompareOptions]) -> Evaluation: ...
@overload
def evaluate(
    models: list[Any] | tuple[StrPath, ...], data: Any, **options: Unpack[CompareOptions]
) -> list[Evaluation]: ...
def evaluate(models: Any, data: Any, **options: Any) -> Evaluation | list[Evaluation]:
    """Scores a model on `data`, or a list of models, each of which is compared with the first.

    The models are names of checkpoints, adapters or GGUF files. Adapters of one base share it.
    """
    is_list = isinstance(models, list | tuple)
    names = [path_of("models", model) for model in (models if is_list else [models])]
    with (
        files_of("data", data) as files,
        reward_functions(options) as (named, functions),
        native_keywords("CompareOptions", named) as keywords,
    ):
        results = list(map(Evaluation._of, _native.compare(names, files, keywords, functions)))
    return results if is_list else results[0]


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
