"""The keywords that functions take. Each is the command line's option of that name.

None means the default, except that `max_length=None` keeps rows whole, as in TRL. These classes are
for type checkers and for reading.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

StrPath = str | PathLike[str]
Names = str | Sequence[str]
#: Bytes, or a text such as "4GB" or "4GiB".
Size = int | str
#: An object, or its text.
Json = Mapping[str, Any] | str
Strategy = Literal["steps", "epoch", "no"]


class LoadOptions(TypedDict, total=False):
    """How a model is stored and run."""

    quant: Literal["nf4", "fp4", "int8", "none"] | None
    double_quant: bool | None
    quant_block_size: int | None
    quant_search: bool | None
    int8_threshold: float | None
    skip_modules: Names | None
    keep_in_fp32: Names | None
    quantize_head: bool
    #: A dict, a `BitsAndBytesConfig`, or a JSON file.
    quantization_config: Any
    #: "auto", "float32", "bfloat16" or "float16", or such a type of PyTorch's or NumPy's.
    dtype: Any
    compute_dtype: Any
    load_format: Literal["auto", "dummy"]
    device: str
    threads: int | None
    max_memory: Size | None
    tensor_parallel_size: int
    distributed_timeout_seconds: float
    max_model_len: int | None
    max_num_batched_tokens: int
    max_num_seqs: int
    speculative: bool | None
    kv_cache_dtype: Literal["auto", "int8"]
    adapter: StrPath | None
    revision: str | None
    chat_template: StrPath | None
    chat_template_kwargs: Json | None
    allow_special_tokens: bool
    # As in transformers and TRL.
    load_in_4bit: bool | None
    load_in_8bit: bool
    bnb_4bit_quant_type: Literal["nf4", "fp4"]
    use_bnb_nested_quant: bool
    torch_dtype: Any
    device_map: str
    trust_remote_code: bool
    low_cpu_mem_usage: bool
    attn_implementation: str


class GenerateOptions(TypedDict, total=False):
    """Defaults come from the model's `generation_config.json`; otherwise it is greedy."""

    max_tokens: int | None
    max_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: Names | None
    ignore_eos: bool


class PerplexityOptions(TypedDict, total=False):
    """As in `kbit eval --text`."""

    context: int
    max_windows: int | None
    save_logits: StrPath | None
    overwrite: bool
    against: StrPath | None


class _ReadingOptions(TypedDict, total=False):
    prompt_field: str | None
    completion_field: str | None
    dataset_text_field: str | None
    sample_by: Literal["line", "paragraph"] | None
    data_encoding: str | None
    dataset_config: str | None
    dataset_train_split: str | None
    dataset_test_split: str | None
    max_bad_fraction: float | None
    max_length: int | None
    max_seq_length: int | None


class _RowOptions(_ReadingOptions, total=False):
    assistant_only_loss: bool
    completion_only_loss: bool
    eos_token: str | None


class _CalibrationOptions(_ReadingOptions, total=False):
    #: Any data that `train` takes, or a text file.
    calibration_data: Any
    calibration_tokens: int


class EvaluateOptions(_RowOptions, total=False):
    """As in `kbit eval --data`."""

    held_out: bool
    generate: bool
    max_answers: int
    max_tokens: int | None


class TrainOptions(LoadOptions, _RowOptions, total=False):
    """TRL's names, with the defaults of `kbit train`."""

    overwrite: bool
    resume_from_checkpoint: bool | StrPath | None
    eval_data: Any
    eval_fraction: float
    data_seed: int | None
    save_held_out: StrPath | None
    sample_answers: int
    load_best_model_at_end: bool
    lora_r: int
    lora_alpha: float
    lora_dropout: float
    lora_target_modules: Names | None
    lora_modules_to_save: Names | None
    lora_rank_pattern: Json | None
    lora_alpha_pattern: Json | None
    use_rslora: bool
    use_dora: bool
    train_untrained_tokens: bool
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    packing: bool
    shuffle: bool
    shuffle_dataset: bool
    seed: int
    optim: str
    optim_args: str | None
    learning_rate: float | None
    weight_decay: float
    adam_beta1: float | None
    adam_beta2: float | None
    adam_epsilon: float | None
    max_grad_norm: float
    num_train_epochs: float
    max_steps: int | None
    lr_scheduler_type: str
    lr_scheduler_kwargs: Json | None
    warmup_steps: float
    warmup_ratio: float
    gradient_checkpointing: bool | None
    activation_checkpointing: bool | None
    data_parallel_size: int
    logging_strategy: Strategy | None
    logging_steps: float | None
    logging_first_step: bool
    eval_strategy: Strategy | None
    eval_steps: float | None
    save_strategy: Strategy | None
    save_steps: float | None
    save_total_limit: int | None
    report_to: Literal["none", "tensorboard"]


class QuantizeOptions(LoadOptions, _CalibrationOptions, total=False):
    """As in `kbit quantize`."""

    max_shard_size: Size
    overwrite: bool


class MergeOptions(LoadOptions, total=False):
    """As in `kbit merge`."""

    into: Literal["dequantized", "original"]
    output_dtype: Any
    requantize: bool
    max_shard_size: Size
    overwrite: bool


class ExportOptions(LoadOptions, _CalibrationOptions, total=False):
    """As in `kbit export`."""

    type: Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] | None
    into: Literal["dequantized", "original"]
    adapter_only: bool
    overwrite: bool
