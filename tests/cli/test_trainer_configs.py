"""`kbit train --config` with the files of TRL, Axolotl and LLaMA-Factory."""

import json
import math
import re
import shlex

import pytest

from support.checkpoints import read_json, write_rows

INSTRUCTIONS = [
    {"instruction": f"Add {i}", "input": "to 1" if i % 2 else "", "output": str(i + 1)}
    for i in range(24)
]
CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))


@pytest.fixture
def write(tiny, tmp_path):
    """Writes a tool's file for these rows, and gives the words that train by it."""

    def axolotl(file, entry):
        return {
            "base_model": str(tiny),
            "adapter": "lora",
            "datasets": [{"path": str(file)} | entry],
            "learning_rate": 1e-3,
        }

    def llama_factory(file, entry):
        info = {"rows": {"file_name": file.name} | entry}
        (tmp_path / "dataset_info.json").write_text(json.dumps(info))
        keys = {"stage": "sft", "dataset": "rows", "dataset_dir": str(tmp_path)}
        return {"model_name_or_path": str(tiny)} | keys

    def trl(file, entry):
        return {"model_name_or_path": str(tiny), "dataset_name": str(file), "use_peft": True}

    def words(tool, keys="", rows=INSTRUCTIONS, **entry):
        make = {"axolotl": axolotl, "llama-factory": llama_factory, "trl": trl}[tool]
        config = make(write_rows(tmp_path / "rows.jsonl", rows), entry)
        lines = [f"{key}: {json.dumps(value)}" for key, value in config.items()]
        # Of two keys with one name, the tools take the last.
        lines += [line.strip() for line in keys.splitlines()]
        (tmp_path / "run.yaml").write_text("\n".join(lines))
        return ["train", "--config", tmp_path / "run.yaml", "-o", tmp_path / "out", "--threads", 1]

    return words


@pytest.fixture
def texts(kbit):
    def preview(words):
        return [example["text"] for example in kbit.json(*words, "--dry-run")["examples"]]

    return preview


@pytest.fixture
def run(kbit, tmp_path):
    """Trains, and gives the settings, the adapter's config and each step's learning rate."""

    def train(words):
        kbit(*words, "--logging-steps", 1, "--overwrite")
        out = tmp_path / "out"
        state = read_json(out / "trainer_state.json")
        rates = [entry["learning_rate"] for entry in state["log_history"] if "loss" in entry]
        settings = dict(read_json(out / f"checkpoint-{len(rates)}/run_state.json")["settings"])
        return settings, read_json(out / "adapter_config.json"), rates

    return train


def cosine(peak, warmup, steps):
    falling = [(1 + math.cos(math.pi * i / (steps - warmup))) / 2 for i in range(steps - warmup)]
    return pytest.approx([peak * x for x in [i / warmup for i in range(warmup)] + falling])


def linear(peak, steps):
    return pytest.approx([peak * (1 - i / steps) for i in range(steps)])


def test_an_axolotl_file_trains_as_it_asks(run, write, tmp_path):
    keys = """
        adapter: qlora
        load_in_4bit: true
        lora_r: 4
        lora_alpha: 8
        lora_target_linear: true
        sequence_len: 400
        micro_batch_size: 2
        gradient_accumulation_steps: 3
        num_epochs: 2
        optimizer: adamw_bnb_8bit
        warmup_ratio: 0.25
        saves_per_epoch: 2
        bf16: auto
        wandb_project:
    """
    settings, lora, rates = run(write("axolotl", keys, type="alpaca"))
    assert rates == cosine(1e-3, 2, 8)
    assert (lora["r"], lora["lora_alpha"], len(lora["target_modules"])) == (4, 8, 7)
    assert (settings["quant"], settings["double_quant"]) == ("nf4", "true")
    assert settings["per_device_train_batch_size"] == "2"
    assert "8-bit" in settings["optim"]
    assert len(list((tmp_path / "out").glob("checkpoint-*"))) == 4


def test_a_llama_factory_file_trains_as_it_asks(run, write):
    keys = """
        do_train: true
        finetuning_type: lora
        lora_rank: 4
        lora_target: q_proj, k_proj
        quantization_bit: 8
        max_samples: 20
        per_device_train_batch_size: 2
        gradient_accumulation_steps: 2
        learning_rate: 1.0e-4
        num_train_epochs: 2.0
        lr_scheduler_type: cosine
        warmup_ratio: 0.2
    """
    settings, lora, rates = run(write("llama-factory", keys))
    assert rates == cosine(1e-4, 2, 10)
    assert (lora["lora_alpha"], sorted(lora["target_modules"])) == (8, ["k_proj", "q_proj"])
    assert (settings["quant"], settings["per_device_train_batch_size"]) == ("int8", "2")


@pytest.mark.parametrize(
    ("tool", "rates", "rank", "alpha", "dropout", "targets", "length"),
    [
        ("trl", linear(2e-5, 9), 16, 32, 0.05, 2, 1024),
        ("llama-factory", linear(5e-5, 9), 8, 16, 0, 7, 2048),
        ("axolotl", cosine(1e-3, 1, 24), 16, 32, 0, 2, 512),
    ],
)
def test_the_tools_defaults_apply(run, write, tool, rates, rank, alpha, dropout, targets, length):
    settings, lora, actual = run(write(tool))
    assert actual == rates
    assert (lora["r"], lora["lora_alpha"], len(lora["target_modules"])) == (rank, alpha, targets)
    assert lora["lora_dropout"] == pytest.approx(dropout)
    assert (settings["quant"], settings["max_length"]) == ("none", str(length))


def test_trl_trains_whole_chats_unless_the_file_is_read_as_kbits(kbit, write, texts):
    words = write("trl", rows=[{"messages": CHAT}])
    assert "⟦user:Q" in texts(words)[0]
    assert "--num-train-epochs 3" in kbit(*words, "--dry-run").stderr
    assert "assistant:⟦A" in texts([*words, "--config-format", "kbit"])[0]
    assert "assistant:⟦A" in texts(write("trl", "config_format: kbit", [{"messages": CHAT}]))[0]


def test_the_command_line_overrides_keys_defaults_and_refusals(run, write, tmp_path):
    keys = "optimizer: muon\nwarmup_steps: 3\nadapter: qlora\nload_in_4bit: true\nnum_epochs: 9"
    other = write_rows(tmp_path / "other.jsonl", INSTRUCTIONS[:8])
    typed = "--optim sgd --warmup-ratio 0 --quant int8 --num-train-epochs 1"
    typed += " --per-device-train-batch-size 2 --lr-scheduler-type linear"
    words = write("axolotl", keys, type="unheard_of")
    settings, _, rates = run([*words, *typed.split(), "--data", other])
    assert (rates, settings["quant"]) == (linear(1e-3, 4), "int8")


@pytest.mark.parametrize(
    ("tool", "keys"),
    [
        ("axolotl", "rl: orpo|relora: true|optimizer: muon|lora_r: many|lr_scheduler: rex|odd: 1"),
        ("llama-factory", "stage: ppo|pissa_init: true|dataset: absent|val_size: 5|use_galore: 1"),
        ("trl", "sync_ref_model: true|neftune_noise_alpha: 5|deepspeed: z.json|optim: lomo"),
    ],
)
def test_all_that_cannot_be_honoured_is_listed_at_once(kbit, write, tool, keys):
    _, *lines = kbit.usage_error(*write(tool, keys.replace("|", "\n"))).splitlines()
    assert len(lines) == len(keys.split("|"))
    for key in keys.split("|"):
        assert any(key.partition(":")[0] in line for line in lines)


@pytest.mark.parametrize(
    ("tool", "key"),
    [
        ("axolotl", "optimizer: muon"),
        ("axolotl", "lr_scheduler: one_cycle"),
        ("axolotl", "val_set_size: 4"),
        ("llama-factory", "quantization_bit: 3"),
        ("llama-factory", "quantization_bit: 4\nquantization_method: hqq"),
    ],
)
def test_the_option_in_a_hint_works(kbit, write, tool, key):
    words = [*write(tool, key), "--dry-run"]
    kbit(*words, *shlex.split(re.search(r"--\S+ \S+", kbit.usage_error(*words))[0]))


def test_a_new_run_resumes_with_the_defaults_of_trl(kbit, write):
    words = write("trl", "max_steps: 2")
    kbit(*words)
    assert "is read as a config of TRL" in kbit(*words, "--resume-from-checkpoint").stderr


def test_naming_a_repository_does_not_push(kbit, write):
    log = kbit(*write("axolotl", "hub_model_id: ann/out"), "--dry-run").stderr
    assert re.search("hub_model_id in .* no effect without --push-to-hub", log)


def test_only_a_typo_gets_a_guess(kbit, write):
    assert "did you mean num_epochs?" in kbit.usage_error(*write("axolotl", "num_epoch: 1"))
    for key in ("data_sheets", "relorra"):
        assert "did you mean" not in kbit.usage_error(*write("axolotl", f"{key}: 1"))


def test_what_is_not_applied_is_said(kbit, write):
    keys = """
        flash_attention: true
        liger_rope: true
        sdp_attention: false
        a_key_of_a_later_release:
        chat_template: llama3
        optimizer: adamw_torch_4bit
        hub_token: hf_secret
    """
    log = kbit(*write("axolotl", keys), "--dry-run").stderr
    assert re.search("note: flash_attention, liger_rope in .* no effect", log)
    for key in ("chat_template", "optimizer", "hub_token"):
        assert f"warning: {key} in " in log
    assert "hf_secret" not in log


def test_full_fine_tuning_is_not_taken_for_lora(kbit, write):
    assert "full fine-tuning" in kbit.usage_error(*write("axolotl", "adapter:"))
    assert "finetuning_type" in kbit.usage_error(*write("llama-factory", "finetuning_type: full"))
    assert "only adapters" in kbit.error(*write("trl", "use_peft: false"))
    assert "would train all weights" in kbit(*write("trl", "use_peft:"), "--dry-run").stderr


def test_a_file_sets_only_harmless_variables(kbit, write):
    kbit(*write("trl", "env: {WANDB_MODE: offline}"), "--dry-run")
    words = [*write("trl", "env: {TMP_FOR_A_TEST: x}"), "--dry-run"]
    assert "in the shell" in kbit.usage_error(*words)
    kbit.with_variables(TMP_FOR_A_TEST="x")(*words)


def test_axolotls_alpaca_type_is_plain_text(write, texts):
    without, with_input = texts(write("axolotl", type="alpaca"))
    assert without.startswith("<s>Below is an instruction that describes a task. Write")
    assert without.endswith("request.\n\n### Instruction:\nAdd 0\n\n### Response:\n⟦1</s>⟧")
    assert "task, paired with an input" in with_input
    assert with_input.endswith("Add 1\n\n### Input:\nto 1\n\n### Response:\n⟦2</s>⟧")


def test_the_text_of_a_format_stays_text(write, texts):
    custom = {
        "system_prompt": '"{{ 1 }}\\',
        "field_instruction": "a b",
        "field_output": "c",
        "no_input_format": "{{% é %}}{instruction}\n",
    }
    words = write("axolotl", rows=[{"a b": "{{ 2 }}", "c": "x"}], type=custom)
    assert texts(words) == ['<s>"{{ 1 }}\\{% é %}{{ 2 }}\n⟦x</s>⟧']


TURNS = [{"who": "client", "says": "Q"}, {"who": "agent", "says": "A"}]


@pytest.mark.parametrize(
    ("tool", "row", "entry"),
    [
        (
            "axolotl",
            {"talk": TURNS},
            {
                "type": "chat_template",
                "field_messages": "talk",
                "message_property_mappings": {"role": "who", "content": "says"},
                "roles": {"user": ["client"], "assistant": ["agent"]},
                "roles_to_train": ["agent"],
            },
        ),
        (
            "llama-factory",
            {"talk": TURNS, "system": "This column is not named."},
            {
                "formatting": "sharegpt",
                "columns": {"messages": "talk"},
                "tags": {
                    "role_tag": "who",
                    "content_tag": "says",
                    "user_tag": "client",
                    "assistant_tag": "agent",
                },
            },
        ),
        (
            "llama-factory",
            {"q": "Q", "a": "A", "input": "This column is not named."},
            {"columns": {"prompt": "q", "response": "a"}},
        ),
    ],
)
def test_columns_and_roles_are_renamed(write, texts, tool, row, entry):
    assert texts(write(tool, rows=[row] * 2, **entry))[0] == "<s>user:Q</s>assistant:⟦A</s>⟧"


def test_llama_factory_puts_one_line_break_before_the_input(write, texts):
    assert texts(write("llama-factory"))[1] == "<s>user:Add 1\nto 1</s>assistant:⟦2</s>⟧"


def test_axolotl_drops_long_and_repeated_rows(kbit, write):
    rows = [*INSTRUCTIONS[:3], INSTRUCTIONS[0], {"instruction": "Q", "output": "x" * 99}]
    keys = "sequence_len: 64\ndataset_exact_deduplication: true"
    report = kbit.json(*write("axolotl", keys, rows), "--dry-run")
    assert (report["steps"], report["truncated"]) == (3, [])


def test_held_out_sets_are_read_like_the_others(kbit, write, tmp_path):
    held = {"path": str(write_rows(tmp_path / "held.jsonl", INSTRUCTIONS[:3])), "split": "train"}
    keys = f"test_datasets: [{json.dumps(held | {'type': 'alpaca'})}]"
    report = kbit.json(*write("axolotl", keys, type="alpaca", split="train[:50%]"), "--dry-run")
    assert (report["rows"], report["held_out"]["rows"]) == (12, 3)
    report = kbit.json(*write("llama-factory", "eval_dataset: rows"), "--dry-run")
    assert report["held_out"]["rows"] == 24
    assert "read differently" in kbit.usage_error(*write("axolotl", keys, type="completion"))


RANKED = {"ranking": True, "columns": {"prompt": "q", "chosen": "a", "rejected": "b"}}
PAIR = {"q": "Q", "a": "good", "b": "bad"}


@pytest.mark.parametrize(
    ("tool", "keys", "row", "entry", "expected"),
    [
        (
            "axolotl",
            "rl: ipo\nrl_beta: 0.5\nsample_packing: false",
            {"conversation": CHAT[:1], "better": GOOD, "worse": BAD},
            {
                "type": "chat_template.default",
                "field_messages": "conversation",
                "field_chosen": "better",
                "field_rejected": "worse",
            },
            {"method": "dpo", "beta": "0.5", "loss_type": "ipo"},
        ),
        (
            "axolotl",
            "rl: kto\nkto_desirable_weight: 0.2\nmicro_batch_size: 2",
            {"prompt": "Q", "completion": "A", "label": True},
            {"type": "llama3.ultra"},
            {"method": "kto", "desirable_weight": "0.2"},
        ),
        (
            "axolotl",
            "rl: grpo\nmicro_batch_size: 2\ntrl: {reward_funcs: [think_format], use_vllm: true, "
            "num_generations: 2, max_completion_length: 4, scale_rewards: false}",
            {"prompt": "Q"},
            {},
            {"method": "grpo", "num_generations": "2"},
        ),
        (
            "llama-factory",
            "stage: dpo\npref_beta: 0.3\npref_loss: hinge",
            PAIR,
            RANKED,
            {"method": "dpo", "beta": "0.3", "loss_type": "hinge"},
        ),
        (
            "llama-factory",
            "stage: kto\nper_device_train_batch_size: 1\ngradient_accumulation_steps: 2",
            {"instruction": "Q", "output": "A", "liked": True},
            {"columns": {"kto_tag": "liked"}},
            {
                "method": "kto",
                "per_device_train_batch_size": "2",
                "gradient_accumulation_steps": "1",
            },
        ),
        ("llama-factory", "stage: rm\npref_beta: 0.3", PAIR, RANKED, {"method": "reward"}),
    ],
)
def test_methods(run, write, tool, keys, row, entry, expected):
    settings, _, _ = run([*write(tool, keys, [row] * 2, **entry), "--max-steps", 1])
    assert {key: settings.get(key) for key in expected} == expected


def test_max_samples_applies_to_data_from_the_command_line(kbit, write, tmp_path):
    words = write("llama-factory", "max_samples: 5")
    assert kbit.json(*words, "--data", tmp_path / "rows.jsonl", "--dry-run")["rows"] == 5
