"""The keywords that functions take, for editors and type checkers.

Each keyword is the command-line option of that name, as described in docs/cli.md. None means the
default, except that `max_length=None` keeps rows whole, as in TRL. `make options` writes this file.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

StrPath = str | PathLike[str]
Names = str | Sequence[str]
#: The name of a built-in reward function, or a function with TRL's signature.
Reward = str | Callable[..., Any]


class LoadOptions(TypedDict, total=False):
    quant: Literal["nf4", "fp4", "int8", "none", "w4a16", "fp8"] | None
    double_quant: bool | None
    use_bnb_nested_quant: bool | None
    quant_block_size: int | None
    quant_search: bool | None
    int8_threshold: float | None
    quantization_config: Any
    load_format: Literal["auto", "dummy", "safetensors", "bitsandbytes"] | None
    load_in_4bit: bool | None
    load_in_8bit: bool | None
    bnb_4bit_quant_type: Literal["nf4", "fp4"] | None
    quantization: Literal["bitsandbytes", "fp8"] | None
    dtype: Any
    torch_dtype: Any
    compute_dtype: Any
    skip_modules: Names | None
    keep_in_fp32: Names | None
    quantize_head: bool | None
    quantize_sensitive: bool | None
    device: str | None
    device_map: Any
    threads: int | None
    max_memory: int | str | None
    trust_remote_code: bool | None
    enforce_eager: bool | None
    low_cpu_mem_usage: bool | None
    max_lora_rank: Any
    attn_implementation: Any
    block_size: Any
    gpu_layers: int | None
    n_gpu_layers: int | None
    cpu_moe: bool | None
    n_cpu_moe: int | None
    max_host_memory: int | str | None
    assume_gpu_memory: int | str | None
    tensor_parallel_size: int | None
    distributed_timeout_seconds: float | None
    max_model_len: int | None
    max_num_batched_tokens: int | None
    max_num_seqs: int | None
    kv_cache_dtype: Literal["auto", "int8"] | None
    speculative: bool | None
    draft_model: StrPath | None
    speculative_model: StrPath | None
    draft_revision: str | None
    num_speculative_tokens: int | None
    speculative_config: Mapping[str, Any] | str | None
    adapter: StrPath | None
    revision: str | None
    model_revision: str | None
    chat_template: StrPath | None
    chat_template_path: StrPath | None
    chat_template_kwargs: Mapping[str, Any] | str | None
    allow_special_tokens: bool | None


class GenerateOptions(TypedDict, total=False):
    max_tokens: int | None
    max_new_tokens: int | None
    min_tokens: int | None
    min_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: Names | None
    ignore_eos: bool | None
    response_format: Any
    structured_outputs: Mapping[str, Any] | str | None
    tool_choice: str | None
    logprobs: bool | None
    top_logprobs: int | None


class PerplexityOptions(TypedDict, total=False):
    context: int | None
    max_windows: int | None
    save_logits: StrPath | None
    overwrite: bool | None
    against: StrPath | None


class EmbedOptions(TypedDict, total=False):
    pooling: Literal["last", "mean"] | None
    prompt_name: str | None
    prompt: str | None
    dimensions: int | None
    normalize: bool | None
    normalize_embeddings: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["right", "left"] | None
    add_special_tokens: bool | None


class EvaluateOptions(TypedDict, total=False):
    datasets: Sequence[Mapping[str, Any] | StrPath] | None
    max_samples: int | None
    max_length: int | None
    max_seq_length: int | None
    dataset_exact_deduplication: bool | None
    excess_length_strategy: Literal["truncate", "drop"] | None
    assistant_only_loss: bool | None
    completion_only_loss: bool | None
    eos_token: str | None
    prompt_field: str | None
    completion_field: str | None
    dataset_text_field: str | None
    prompt_template: str | None
    completion_template: str | None
    response_template: str | None
    system: str | None
    raw: bool | None
    rename_columns: Mapping[str, Any] | str | None
    rename_message_keys: Mapping[str, Any] | str | None
    rename_roles: Mapping[str, Any] | str | None
    sample_by: Literal["line", "paragraph"] | None
    data_encoding: str | None
    dataset_config: str | None
    dataset_train_split: str | None
    dataset_test_split: str | None
    max_bad_fraction: float | None
    held_out: bool | None
    generate: bool | None
    save_answers: StrPath | None
    overwrite: bool | None
    metric: Reward | Sequence[Reward] | None
    max_answers: int | None
    max_tokens: int | None
    max_new_tokens: int | None
    reward_timeout: float | None


class CompareOptions(LoadOptions, total=False):
    datasets: Sequence[Mapping[str, Any] | StrPath] | None
    max_samples: int | None
    max_length: int | None
    max_seq_length: int | None
    dataset_exact_deduplication: bool | None
    excess_length_strategy: Literal["truncate", "drop"] | None
    assistant_only_loss: bool | None
    completion_only_loss: bool | None
    eos_token: str | None
    prompt_field: str | None
    completion_field: str | None
    dataset_text_field: str | None
    prompt_template: str | None
    completion_template: str | None
    response_template: str | None
    system: str | None
    raw: bool | None
    rename_columns: Mapping[str, Any] | str | None
    rename_message_keys: Mapping[str, Any] | str | None
    rename_roles: Mapping[str, Any] | str | None
    sample_by: Literal["line", "paragraph"] | None
    data_encoding: str | None
    dataset_config: str | None
    dataset_train_split: str | None
    dataset_test_split: str | None
    max_bad_fraction: float | None
    held_out: bool | None
    generate: bool | None
    save_answers: StrPath | None
    overwrite: bool | None
    metric: Reward | Sequence[Reward] | None
    max_answers: int | None
    max_tokens: int | None
    max_new_tokens: int | None
    reward_timeout: float | None


class TrainOptions(LoadOptions, total=False):
    datasets: Sequence[Mapping[str, Any] | StrPath] | None
    max_samples: int | None
    max_length: int | None
    max_seq_length: int | None
    dataset_exact_deduplication: bool | None
    excess_length_strategy: Literal["truncate", "drop"] | None
    assistant_only_loss: bool | None
    completion_only_loss: bool | None
    eos_token: str | None
    prompt_field: str | None
    completion_field: str | None
    dataset_text_field: str | None
    prompt_template: str | None
    completion_template: str | None
    response_template: str | None
    system: str | None
    raw: bool | None
    rename_columns: Mapping[str, Any] | str | None
    rename_message_keys: Mapping[str, Any] | str | None
    rename_roles: Mapping[str, Any] | str | None
    sample_by: Literal["line", "paragraph"] | None
    data_encoding: str | None
    dataset_config: str | None
    dataset_train_split: str | None
    dataset_test_split: str | None
    max_bad_fraction: float | None
    eval_data: Any
    eval_fraction: float | None
    data_seed: int | None
    save_held_out: StrPath | None
    early_stopping_patience: int | None
    sample_answers: int | None
    load_best_model_at_end: bool | None
    metric_for_best_model: str | None
    overwrite: bool | None
    overwrite_output_dir: bool | None
    resume_from_checkpoint: bool | StrPath | None
    logging_strategy: Literal["steps", "epoch", "no"] | None
    logging_steps: float | None
    logging_first_step: bool | None
    eval_strategy: Literal["steps", "epoch", "no"] | None
    evaluation_strategy: Literal["steps", "epoch", "no"] | None
    eval_steps: float | None
    save_strategy: Literal["steps", "epoch", "no"] | None
    save_steps: float | None
    save_total_limit: int | None
    method: Literal["sft", "dpo", "kto", "grpo", "rloo", "distill", "classify", "reward"] | None
    beta: float | None
    loss_type: Names | None
    loss_weights: float | Sequence[float] | None
    label_smoothing: float | None
    desirable_weight: float | None
    undesirable_weight: float | None
    disable_dropout: bool | None
    teacher_model_name_or_path: StrPath | None
    teacher_model_revision: str | None
    teacher_quant: Literal["nf4", "fp4", "int8", "none", "w4a16", "fp8"] | None
    center_rewards_coefficient: float | None
    max_completion_length: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    steps_per_generation: int | None
    generation_batch_size: int | None
    num_iterations: int | None
    num_generations: int | None
    num_generations_eval: int | None
    epsilon: float | None
    epsilon_high: float | None
    mask_truncated_completions: bool | None
    scale_rewards: Literal["group", "batch", "none"] | None
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] | None
    importance_sampling_level: Literal["token", "sequence"] | None
    delta: float | None
    use_bias_correction_kl: bool | None
    importance_sampling_correction: bool | None
    importance_sampling_clip_max: float | None
    normalize_advantages: bool | None
    reward_clip_range: float | Sequence[float] | None
    lora_r: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    lora_target_modules: Names | None
    lora_target_parameters: Names | None
    lora_modules_to_save: Names | None
    lora_rank_pattern: Mapping[str, Any] | str | None
    lora_alpha_pattern: Mapping[str, Any] | str | None
    use_rslora: bool | None
    use_dora: bool | None
    use_peft: bool | None
    train_untrained_tokens: bool | None
    per_device_train_batch_size: int | None
    gradient_accumulation_steps: int | None
    packing: bool | None
    shuffle: bool | None
    shuffle_dataset: bool | None
    train_sampling_strategy: str | None
    seed: int | None
    optim: str | None
    optim_args: str | None
    learning_rate: float | None
    loraplus_lr_ratio: float | None
    weight_decay: float | None
    adam_beta1: float | None
    adam_beta2: float | None
    adam_epsilon: float | None
    max_grad_norm: float | None
    num_train_epochs: float | None
    max_steps: int | None
    lr_scheduler_type: str | None
    lr_scheduler_kwargs: Mapping[str, Any] | str | None
    warmup_steps: float | None
    warmup_ratio: float | None
    gradient_checkpointing: bool | None
    activation_checkpointing: bool | None
    data_parallel_size: int | None
    reward_funcs: Reward | Sequence[Reward] | None
    reward_model_name_or_path: StrPath | None
    reward_weights: float | Sequence[float] | None
    metric: Reward | Sequence[Reward] | None
    max_answers: int | None
    max_tokens: int | None
    max_new_tokens: int | None
    reward_timeout: float | None
    report_to: Names | None
    run_name: str | None
    project: str | None
    push_to_hub: bool | None
    hub_model_id: str | None
    hub_private_repo: bool | None
    bf16: bool | None
    fp16: bool | None
    per_device_eval_batch_size: Any
    eval_accumulation_steps: Any
    dataset_num_proc: Any
    dataloader_num_workers: Any
    gradient_checkpointing_kwargs: Any
    pad_token: Any
    pad_to_multiple_of: Any
    logging_dir: Any
    log_level: Any
    hub_strategy: Any
    ddp_timeout: Any
    do_eval: bool | None
    eval_on_start: bool | None
    eval_packing: bool | None
    padding_free: bool | None
    use_cpu: bool | None
    tf32: bool | None
    torch_compile: bool | None
    use_liger_kernel: bool | None
    dataloader_pin_memory: bool | None
    remove_unused_columns: bool | None
    ddp_find_unused_parameters: bool | None
    disable_tqdm: bool | None
    save_safetensors: bool | None


class QuantizeOptions(LoadOptions, total=False):
    max_shard_size: int | str | None
    overwrite: bool | None
    overwrite_output_dir: bool | None
    calibration_data: Any
    calibration_tokens: int | None
    max_length: int | None
    max_seq_length: int | None
    prompt_field: str | None
    completion_field: str | None
    dataset_text_field: str | None
    prompt_template: str | None
    completion_template: str | None
    response_template: str | None
    system: str | None
    raw: bool | None
    rename_columns: Mapping[str, Any] | str | None
    rename_message_keys: Mapping[str, Any] | str | None
    rename_roles: Mapping[str, Any] | str | None
    sample_by: Literal["line", "paragraph"] | None
    data_encoding: str | None
    dataset_config: str | None
    dataset_train_split: str | None
    dataset_test_split: str | None
    max_bad_fraction: float | None
    push_to_hub: bool | None
    hub_model_id: str | None
    hub_private_repo: bool | None


class MergeOptions(LoadOptions, total=False):
    into: Literal["dequantized", "original"] | None
    output_dtype: Any
    requantize: bool | None
    max_shard_size: int | str | None
    overwrite: bool | None
    overwrite_output_dir: bool | None
    push_to_hub: bool | None
    hub_model_id: str | None
    hub_private_repo: bool | None


class ExportOptions(LoadOptions, total=False):
    type: Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] | None
    outtype: Literal["f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] | None
    into: Literal["dequantized", "original"] | None
    adapter_only: bool | None
    overwrite: bool | None
    calibration_data: Any
    calibration_tokens: int | None
    max_length: int | None
    max_seq_length: int | None
    prompt_field: str | None
    completion_field: str | None
    dataset_text_field: str | None
    prompt_template: str | None
    completion_template: str | None
    response_template: str | None
    system: str | None
    raw: bool | None
    rename_columns: Mapping[str, Any] | str | None
    rename_message_keys: Mapping[str, Any] | str | None
    rename_roles: Mapping[str, Any] | str | None
    sample_by: Literal["line", "paragraph"] | None
    data_encoding: str | None
    dataset_config: str | None
    dataset_train_split: str | None
    dataset_test_split: str | None
    max_bad_fraction: float | None
    push_to_hub: bool | None
    hub_model_id: str | None
    hub_private_repo: bool | None
