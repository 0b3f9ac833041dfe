"""Translates PEFT's LoraConfig to keywords."""

from collections.abc import Mapping
from typing import Any

from kbit.errors import Error, KeywordError

_KEYWORDS = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_target_modules",
    "target_parameters": "lora_target_parameters",
    "modules_to_save": "lora_modules_to_save",
    "rank_pattern": "lora_rank_pattern",
    "alpha_pattern": "lora_alpha_pattern",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}
#: PEFT's defaults, where they are not kbit's.
_DEFAULTS: dict[str, Any] = {"r": 8, "lora_alpha": 8}
#: These describe the file or the runtime, or only qualify a field that is refused.
_WITHOUT_EFFECT = {
    "auto_mapping",
    "base_model_name_or_path",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
}


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple | set | dict) and not value)


def with_peft_config(options: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """Returns `options` with the fields of a LoraConfig, or of a dict like adapter_config.json."""
    merged = dict(options)
    if config is None:
        return merged
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise KeywordError(f"peft_config takes a LoraConfig or a dict, not {type(config).__name__}")
    task = "SEQ_CLS" if options.get("method") in ("classify", "reward") else "CAUSAL_LM"
    fixed = {"peft_type": "LORA", "task_type": task, "bias": "none", "init_lora_weights": True}
    for name, given in (_DEFAULTS | dict(fields)).items():
        value = getattr(given, "value", given)
        if name in _WITHOUT_EFFECT or _is_unset(value):
            continue
        if keyword := _KEYWORDS.get(name):
            if options.get(keyword) is not None:
                raise Error(f"peft_config sets {name}, and so does {keyword}=; give only one")
            # PEFT keeps the targets in a set, whose order changes from one process to the next.
            is_set = name == "target_modules" and not isinstance(value, str)
            merged[keyword] = sorted(value) if is_set else value
        elif value is not False if name not in fixed else value != fixed[name]:
            cure = f"set it to {fixed[name]!r}" if name in fixed else "leave it out"
            raise Error(f"peft_config has {name}={value!r}, which kbit cannot honour here; {cure}")
    if merged.get("lora_target_modules") is None:
        raise Error(
            "peft_config has no target_modules, and kbit lacks PEFT's default for each model; "
            "set it to 'all-linear', or to names such as ['q_proj', 'v_proj']"
        )
    return merged
