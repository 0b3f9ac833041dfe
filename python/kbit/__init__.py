"""Runs and fine-tunes Hugging Face language models in 4 or 8 bits.

import kbit

model = kbit.load("HuggingFaceTB/SmolLM2-135M-Instruct")
print(model.chat("Why is the sky blue?").text)
"""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kbit import _log, _native, options
from kbit._commands import evaluate, export, merge, quantize, train
from kbit._log import set_log_level
from kbit._model import Model, load
from kbit._stream import Stream
from kbit.errors import Error, KeywordError, StopTraining
from kbit.results import (
    Classification,
    Difference,
    Evaluation,
    ExportResult,
    Figure,
    Generation,
    LogEntry,
    Logprob,
    MergeResult,
    ModelInfo,
    Perplexity,
    QuantizeResult,
    ToolCall,
    TrainingPreview,
    TrainResult,
)

__version__: str = _native.version
__all__ = [
    "Classification",
    "Difference",
    "Error",
    "Evaluation",
    "ExportResult",
    "Figure",
    "Generation",
    "KeywordError",
    "LogEntry",
    "Logprob",
    "MergeResult",
    "Model",
    "ModelInfo",
    "Perplexity",
    "QuantizeResult",
    "StopTraining",
    "Stream",
    "ToolCall",
    "TrainResult",
    "TrainingPreview",
    "evaluate",
    "export",
    "functional",
    "load",
    "merge",
    "options",
    "quantize",
    "set_log_level",
    "train",
]

_native.set_installation(str(Path(__file__).absolute().parent), sys.executable or "")
_log.install()

if TYPE_CHECKING:
    from kbit import functional
else:

    def __getattr__(name):
        # NumPy takes longer to import than all the rest.
        if name == "functional":
            return importlib.import_module("kbit.functional")
        raise AttributeError(f"module 'kbit' has no attribute '{name}'")
