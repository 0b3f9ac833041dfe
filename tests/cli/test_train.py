"""The loop, the memory and the output of `kbit train`, on the tiny model."""

import math
import shutil
import xml.etree.ElementTree as ET

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.checkpoints import END, edit_json, read_json, write_rows
from support.training import ADAPTER, ROWS, WORDS, assert_same_run, checkpoint_names

EXACT = ["--compute-dtype", "float32"]


def logged(folder, key="loss"):
    history = read_json(folder / "trainer_state.json")["log_history"]
    return {entry["step"]: entry[key] for entry in history if key in entry}


def assert_same_update(first, second):
    for key in ("loss", "grad_norm"):
        assert logged(first, key) == pytest.approx(logged(second, key), rel=1e-5)
    theirs = load_file(second / ADAPTER)
    for name, tensor in load_file(first / ADAPTER).items():
        assert np.linalg.norm(tensor - theirs[name]) <= 1e-4 * np.linalg.norm(tensor), name
        assert tensor.any(), name


# ---- The loop ----

# Plain descent, since Adam would hide a wrong scale.
DESCENT = [*EXACT, "--optim", "sgd", "--learning-rate", 0.1, "--max-grad-norm", 0]
UNEVEN = [{"prompt": "Go:", "completion": "x" * (count - 1)} for count in (2, 5, 20, 60)]


def test_accumulation_weighs_every_token_alike(train):
    options = [*DESCENT, "--max-steps", 2, "--per-device-train-batch-size"]
    whole = train("whole", *options, 4, rows=UNEVEN)
    parts = train("parts", *options, 1, "--gradient-accumulation-steps", 4, rows=UNEVEN)
    assert_same_update(whole, parts)


def test_packed_rows_do_not_see_each_other(kbit, tiny, train, tmp_path):
    def summed_loss(rows):
        result = kbit.json("eval", tiny, "--data", write_rows(tmp_path / "one.jsonl", rows), *EXACT)
        return np.array([result["loss"] * result["tokens"], result["tokens"]])

    options = [*DESCENT, "--packing", "--per-device-train-batch-size", 1, "--no-shuffle"]
    for i, first in enumerate([UNEVEN[2], ROWS[0]]):
        loss, tokens = summed_loss([first]) + summed_loss([ROWS[1]])
        packed = train(f"packed-{i}", *options, rows=[first, ROWS[1]])
        assert logged(packed) == pytest.approx({1: loss / tokens}, rel=1e-5)


def test_overfitted_answers_stop_at_their_end(kbit, train):
    rows = [
        row | {"completion": row["completion"] + "</s>" * (i % 2)} for i, row in enumerate(ROWS)
    ]
    # The tiny model's head has a row of zeros for the end token.
    options = ["--lora-modules-to-save", "lm_head", "--learning-rate", 5e-3, "--max-steps", 60]
    adapter = train("out", *options, rows=rows)
    for row in ROWS[:4]:
        answer = kbit.json("run", adapter, row["prompt"], "--raw", "--max-tokens", 12)
        assert (answer["text"], answer["ids"][-1]) == (row["completion"], END)


def test_the_log_follows_the_schedule_and_held_out_loss_starts_at_step_0(kbit, tiny, data, train):
    options = ["--max-steps", 5, "--warmup-steps", 1, "--learning-rate", 1e-2, "--eval-steps", 2]
    folder = train("out", *options, "--eval-data", data, *EXACT)
    rates = {1: 0, 2: 1e-2, 3: 0.75e-2, 4: 0.5e-2, 5: 0.25e-2}
    assert logged(folder, "learning_rate") == pytest.approx(rates)
    held_out = logged(folder, "eval_loss")
    assert list(held_out) == [0, 2, 4, 5]
    assert held_out[5] < held_out[0] == pytest.approx(logged(folder)[1], rel=1e-5)

    result = kbit.json("eval", folder, "--data", data, *EXACT)
    assert result["tokens"] == sum(len(word) + 1 for word in WORDS)
    assert result["loss"] == pytest.approx(held_out[5], rel=1e-5)
    assert result["base"]["loss"] == pytest.approx(held_out[0], rel=1e-5)

    further = train("further", "--adapter", folder, *EXACT)
    assert logged(further)[1] == pytest.approx(held_out[5], rel=1e-5)
    sparse = train("sparse", *options, "--logging-steps", 2, "--eval-data", data, *EXACT)
    each = logged(folder)
    means = {2: (each[1] + each[2]) / 2, 4: (each[3] + each[4]) / 2, 5: each[5]}
    assert logged(sparse) == pytest.approx(means)


def test_lora_options_beside_an_adapter_get_a_warning(kbit, command, train):
    start = ["--adapter", train("first", "--max-steps", 1), "--max-steps", 1]
    cases = [[], ["--lora-r", 4], ["--lora-target-modules", "q_proj"], ["--use-dora"]]
    for i, options in enumerate(cases):
        log = kbit(*command(f"further-{i}", *start, *options)).stderr
        assert ("keeps its own settings" in log) == bool(options)


def test_an_infinite_weight_ends_the_run_without_an_adapter(kbit, command, changed_model, tmp_path):
    model = changed_model("model.layers.0.input_layernorm.weight", 3, np.inf)
    for steps, reports in [(10, 3), (1, 1)]:
        log = kbit(*command("out", "--max-steps", steps, model=model), status=1).stderr
        assert log.count("not applied") == reports
        assert "infinite or NaN" in log
        assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("rate", [1e25, 1e39])
@pytest.mark.parametrize("options", [["--max-steps", 1], ["--max-steps", 9, "--save-steps", 1]])
def test_a_huge_rate_saves_nothing(kbit, command, tmp_path, rate, options):
    assert "--learning-rate" in kbit.error(*command("out", "--learning-rate", rate, *options))
    assert not list((tmp_path / "out").rglob(ADAPTER))


def test_one_bad_step_changes_nothing(kbit, command, train, changed_model, tmp_path):
    # Token 0 is "!".
    model = changed_model("model.embed_tokens.weight", 0, np.inf)
    options = "--per-device-train-batch-size 1 --no-shuffle --lr-scheduler-type constant".split()
    bad = {"prompt": "!", "completion": "a"}
    rows = [ROWS[0], bad, ROWS[1], bad]
    result = kbit.json(*command("bad", *options, model=model, rows=rows))
    assert (result["steps"], result["skipped_steps"]) == (4, 2)
    clean = train("clean", *options, model=model, rows=ROWS[:2])
    assert (tmp_path / "bad" / ADAPTER).read_bytes() == (clean / ADAPTER).read_bytes()


# ---- Memory ----


def test_recomputing_and_splitting_go_only_as_far_as_memory_demands(kbit, command, train, tmp_path):
    rows = [{"text": word * 40} for word in WORDS]

    def plan(*options):
        return kbit.json(*command("dry", "--dry-run", *EXACT, *options, rows=rows))["memory"]

    options = [*DESCENT, "--max-steps", 2]
    free, recomputed = plan(*DESCENT[2:]), plan(*DESCENT[2:], "--gradient-checkpointing")
    assert (free["recomputed_layers"], recomputed["recomputed_layers"]) == (0, 2)
    tight = plan(*DESCENT[2:], "--max-memory", free["total"] - 1)
    assert tight["recomputed_layers"] > 0
    assert tight["pass_tokens"] == free["pass_tokens"]

    budget = ["--max-memory", recomputed["total"] - recomputed["activations"] // 2]
    result = kbit.json(*command("split", *options, *budget, "--save-steps", 1, rows=rows))
    assert result["memory"]["pass_tokens"] < 0.6 * free["pass_tokens"]
    assert_same_update(train("whole", *options, rows=rows), tmp_path / "split")

    # With all the memory it wants, a resumed run still repeats the split.
    checkpoint = tmp_path / "split/checkpoint-1"
    resumed = train("resumed", *options, "--resume-from-checkpoint", checkpoint, rows=rows)
    assert_same_run(resumed, tmp_path / "split")
    assert "not enough memory" in kbit.error(*command("none", "--max-memory", "10MB"))
    assert not (tmp_path / "none").exists()


def test_the_plan_counts_what_adapters_keep_for_the_backward_pass(kbit, command):
    small, large = (
        kbit.json(*command("dry", "--dry-run", "--lora-r", rank))["memory"] for rank in (8, 264)
    )
    # Each token keeps a float for each rank, in seven matrices of two layers.
    assert large["activations"] - small["activations"] == small["pass_tokens"] * 256 * 4 * 7 * 2


def test_paged_state_leaves_memory(kbit, command):
    options = ["--lora-r", 2048, "--max-steps", 2, "--save-strategy", "no"]
    state = kbit.json(*command("dry", *options, "--dry-run"))["memory"]["optimizer"]
    assert state > 70e6
    plain = kbit.peak_memory(*command("plain", *options, rows=ROWS[:1]))
    paged = kbit.peak_memory(
        *command("paged", *options, "--optim", "paged_adamw_32bit", rows=ROWS[:1])
    )
    assert plain - paged > 0.8 * state


# ---- Options and output ----


def test_the_output_folder(kbit, command, train, tiny):
    folder = train("out", "--max-steps", 5, "--save-steps", 2, "--save-total-limit", 2)
    assert checkpoint_names(folder) == ["checkpoint-4", "checkpoint-5"]
    assert (folder / "tokenizer.json").read_bytes() == (tiny / "tokenizer.json").read_bytes()
    assert f"{logged(folder)[5]:.4f}" in (folder / "README.md").read_text()
    (line,) = ET.parse(folder / "loss.svg").findall("{*}polyline")
    assert len(line.get("points").split()) == 5

    assert "--overwrite" in kbit.error(*command("out"))
    assert "to start from" in kbit.error(*command("out", "--overwrite", "--adapter", folder))
    (folder / "notes.txt").write_text("mine")
    train("out", "--overwrite")
    assert checkpoint_names(folder) == ["checkpoint-1"]
    assert (folder / "notes.txt").read_text() == "mine"


def test_the_template_and_end_token_of_training_go_with_the_adapter(kbit, train, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}[{{ m.content }}{{ tail }}]{% endfor %}")
    variables = ["--chat-template-kwargs", '{"tail": "..."}']
    folder = train("out", "--chat-template", template, *variables, "--eos-token", "<s>")
    further = train("further", model=folder)
    for adapter in (folder, folder / "checkpoint-1", further, further / "checkpoint-1"):
        assert len(kbit.json("run", adapter, "Hi", "--max-tokens", 1)["prompt_ids"]) == 7
        assert read_json(adapter / "generation_config.json")["eos_token_id"] == [END, END - 1]
    chat = write_rows(tmp_path / "chat.json", [{"messages": [{"role": "user", "content": "Hi"}]}])
    words = ["tokenize", folder, "--messages", chat, "--chat-template-kwargs"]
    assert kbit.json(*words, '{"other": 1}')["text"] == "[Hi...]"
    assert kbit.json(*words, '{"tail": "!"}')["text"] == "[Hi!]"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--learning-rate 0", "will learn nothing"),
        ("--warmup-ratio 0.1", "warm-up takes the whole run"),
        (
            "--learning-rate 1 --lora-modules-to-save lm_head --eval-fraction 0.25",
            "held-out loss rose",
        ),
    ],
)
def test_a_useless_run_gets_a_warning(kbit, command, options, expected):
    assert expected in kbit(*command("out", *options.split())).stderr


def test_a_dry_run_needs_no_weights(kbit, tiny, tmp_path):
    model = shutil.copytree(
        tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    rows = write_rows(tmp_path / "rows.jsonl", [*ROWS, {"prompt": "x" * 40, "completion": "y"}])
    words = ["train", model, "--data", rows, "--dry-run", "--preview", 1, "--max-length", 16]
    report = kbit.json(*words, "--per-device-train-batch-size", 3, "--num-train-epochs", 2)
    trained = sum(len(word) + 1 for word in WORDS)
    assert (report["rows"], report["steps"], report["dropped"][0]["row"]) == (9, 6, 9)
    assert (report["tokens"], report["trained_tokens"]) == (trained + 5 * 8, trained)
    (example,) = report["examples"]
    assert example["labels"] == [-100] * 5 + example["ids"][5:]
    assert report["memory_bytes"] > 0
    assert "000:⟦red</s>⟧" in kbit(*words).stdout


def test_a_trl_file_works(kbit, tiny, data, train, tmp_path):
    config = tmp_path / "sft.yaml"
    config.write_text(f"""
model_name_or_path: {tiny}
dataset_name: {data}
output_dir: {tmp_path / "trl"}
use_peft: true
load_in_4bit: true
lora_r: 4
lora_target_modules: [q_proj, v_proj]
lora_task_type: CAUSAL_LM
bf16: false
max_steps: -1
num_train_epochs: 2.0
learning_rate: 2.0e-3
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {{min_lr_rate: 0.1}}
gradient_checkpointing: true
gradient_checkpointing_kwargs: {{use_reentrant: false}}
per_device_eval_batch_size: 4
eval_strategy: "no"
save_strategy: epoch
resume_from_checkpoint: false
report_to: none
push_to_hub: false
label_smoothing_factor: 0
dataloader_drop_last: false
""")
    kbit("train", "--config", config, "--threads", 1)
    options = "--no-double-quant --lora-r 4 --lora-target-modules q_proj,v_proj --max-steps 2"
    options += " --lora-dropout 0.05 --max-length 1024"
    options += " --learning-rate 2e-3 --lr-scheduler-type cosine_with_min_lr"
    options += ' --lr-scheduler-kwargs {"min_lr_rate":0.1} --activation-checkpointing'
    assert_same_run(tmp_path / "trl", train("plain", *options.split(), *EXACT))
    assert checkpoint_names(tmp_path / "trl") == ["checkpoint-1", "checkpoint-2"]


def test_loraplus_raises_the_rate_of_b_matrices(train):
    def after(steps, ratio):
        options = ["--optim", "sgd", "--max-steps", steps, "--no-train-untrained-tokens"]
        folder = train(f"{steps}-{ratio}", *options, "--loraplus-lr-ratio", ratio, *EXACT)
        return load_file(folder / ADAPTER)

    # A has no gradient while B is zero.
    plain, raised, frozen = after(1, 1), after(1, 4), after(2, 0)
    for name, tensor in plain.items():
        assert tensor.any()
        assert (raised[name] == tensor * (4 if "lora_B" in name else 1)).all()
        assert (frozen[name] == tensor * (0 if "lora_B" in name else 1)).all()


def test_patterns_set_ranks(train):
    folder = train("out", "--lora-rank-pattern", '{"down_proj": 3}')
    shapes = {name: tensor.shape for name, tensor in load_file(folder / ADAPTER).items()}
    assert shapes["base_model.model.model.layers.0.mlp.down_proj.lora_A.weight"] == (3, 256)
    assert shapes["base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"] == (16, 128)


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ("--use-peft false", 1, "quantized weights are frozen"),
        ("--lora-r 0 --quant none", 1, "only adapters"),
        ("--lora-target-modules nothing", 1, "nothing"),
        ('--lora-rank-pattern {"q_proj":1.5}', 1, "whole numbers"),
        ("--optim lion_8bti", 1, "did you mean lion_8bit?"),
        ("--optim sgd --optim-args nesterov=true", 1, "use only momentum"),
        ("--optim ademamix --optim-args beta3=1", 1, "below 1"),
        ("--optim ademamix --optim-args alpha", 1, "alpha=NUMBER"),
        ("--adam-epsilon 0", 1, "divide by zero"),
        ("--adam-epsilon 1e-60", 1, "divide by zero"),
        ("--save-steps 2.5", 1, "whole number"),
        ("--max-length 200000", 1, "131072 positions"),
        ("--resume-from-checkpoint nowhere", 1, "no checkpoint in nowhere"),
        ("--lora-target-modules all-linear lm_head", 1, "only alone"),
        ("--max-steps 0", 2, "-1 to go by epochs"),
        ("--learning-rate nan", 2, "not 'nan'"),
        ("--report-to comet_ml", 2, "tensorboard"),
        ("--load-best-model-at-end", 1, "needs held-out rows"),
        ("--data-parallel-size 5000", 1, "4096 at most"),
    ],
)
def test_refusals_come_before_anything_is_written(
    kbit, command, tmp_path, options, status, expected
):
    assert expected in kbit.error(*command("out", *options.split()), status=status)
    assert not (tmp_path / "out").exists()


def test_bench_needs_only_a_config(kbit, tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    result = kbit.json("bench", tmp_path, "--train", "--load-format", "dummy", "--repetitions", 1)
    assert result["memory"]["pass_tokens"] == 4 * 256
    assert 0 < result["train_tokens_per_second"] < math.inf


@pytest.mark.parametrize("arithmetic", [EXACT, ["--quant", "none"]], ids=["exact", "unquantized"])
def test_the_plan_covers_each_threads_panel_of_a_float_head(kbit, tiny, tmp_path, arithmetic):
    shutil.copy(tiny / "config.json", tmp_path)
    # Each thread's share is 160 columns, which an integer head would take as one panel.
    edit_json(tmp_path / "config.json", vocab_size=200_000, hidden_size=320)
    words = ["bench", tmp_path, "--train", "--load-format", "dummy", *arithmetic, "--threads", 2]
    words += ["--batch", 1, "--prompt-tokens", 2, "--repetitions", 1]
    assert kbit.peak_memory(*words) <= kbit.json(*words)["memory"]["total"]


def test_a_dummy_table_takes_no_more_memory_than_a_mapped_one(kbit, tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    words = ["bench", tmp_path, "--load-format", "dummy", "--max-tokens", 0, "--prompt-tokens", 8]
    small = kbit.peak_memory(*words)
    edit_json(tmp_path / "config.json", vocab_size=400_000)
    # The float32 table would be 205 MB, and the head is a quarter of that.
    assert kbit.peak_memory(*words) < small + 150e6
