"""Every key of TRL's config classes, as the installed TRL declares them."""

import dataclasses
import enum
import json

import pytest
import trl
from trl.scripts.grpo import GRPOScriptArguments
from trl.scripts.rloo import RLOOScriptArguments

from support.checkpoints import write_rows

CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
REWARD = ["--reward-funcs", "think_format"]
# For each method: TRL's classes, a row, and the options that have no default.
METHODS = {
    "sft": ([trl.SFTConfig, trl.ScriptArguments], {"messages": CHAT}, []),
    "dpo": ([trl.DPOConfig, trl.ScriptArguments], PAIR, []),
    "kto": ([trl.KTOConfig, trl.ScriptArguments], PAIR, []),
    "reward": ([trl.RewardConfig, trl.ScriptArguments], PAIR, []),
    "grpo": ([trl.GRPOConfig, GRPOScriptArguments], {"prompt": "Q"}, REWARD),
    "rloo": ([trl.RLOOConfig, RLOOScriptArguments], {"prompt": "Q"}, REWARD),
    "distill": ([trl.DistillationConfig, trl.ScriptArguments], {"prompt": "Q"}, []),
}


def defaults_of(classes):
    def default(field):
        has_factory = field.default_factory is not dataclasses.MISSING
        value = field.default_factory() if has_factory else field.default
        return value.value if isinstance(value, enum.Enum) else value

    fields = (field for config in classes for field in dataclasses.fields(config))
    return {field.name: default(field) for field in fields if field.init}


@pytest.mark.parametrize("method", METHODS)
def test_a_key_at_its_default_changes_nothing(kbit, tiny, tmp_path, figure, method):
    classes, row, options = METHODS[method]
    defaults = defaults_of([*classes, trl.ModelConfig, trl.DatasetMixtureConfig])
    data = write_rows(tmp_path / "rows.jsonl", [row] * 8)
    # Without use_peft, the file would ask for full fine-tuning.
    needed = {"model_name_or_path": str(tiny), "dataset_name": str(data), "use_peft": True}
    if method == "distill":
        needed["teacher_model_name_or_path"] = str(tiny)

    def plan(keys):
        (tmp_path / "run.json").write_text(json.dumps(keys))
        words = ["train", "--method", method, "--config", tmp_path / "run.json", *options]
        result = kbit(*words, "--dry-run", "--json", "--threads", 1)
        report = json.loads(result.stdout)
        # The summary of the settings has the only lines with these words.
        words = ("learning rate", "rank", "dropout")
        # PyTorch's fused AdamW is the same optimizer.
        log = result.stderr.replace("adamw_torch_fused", "adamw_torch")
        lines = [line for line in log.splitlines() if not line.startswith("note:")]
        summary = [line for line in lines if any(word in line for word in words)]
        assert summary
        return summary, report["steps"], report["examples"], report["memory"]["adapter"]

    assert plan(defaults | needed) == plan(needed)
    figure(f"{method}: all {len(defaults)} of TRL's keys pass at their defaults")
