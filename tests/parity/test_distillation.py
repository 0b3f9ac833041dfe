"""On-policy distillation against TRL's trainer, and what it recovers of a quantized model."""

import pytest
from datasets import Dataset
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerFast
from trl import DistillationConfig, DistillationTrainer

from support import oracle
from support.adapters import ALL_LINEAR, WEIGHTS, load_in_peft, make_adapter
from support.checkpoints import write_rows
from support.oracle import EXACT, FORMATS
from support.program import SHARED_DATA
from support.rollouts import PROMPTS, history, with_many_stop_tokens
from support.training import as_options

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:::torch", "ignore:::trl")

ROWS = [{"prompt": row["prompt"]} for row in PROMPTS[:6]]
#: With a top-k of 1, both trainers sample the same completions. Plain SGD moves the adapter by the
#: sum of its gradients.
COMMON = {
    "top_k": 1,
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "max_steps": 2,
    "logging_steps": 1,
    "shuffle_dataset": False,
    "per_device_train_batch_size": 3,
    "max_completion_length": 8,
}


@pytest.fixture(scope="module")
def student(llama, tmp_path_factory):
    return with_many_stop_tokens(llama, tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="module")
def narrower(tmp_path_factory):
    return oracle.save_llama(tmp_path_factory.mktemp("teacher"), hidden_size=64)


@pytest.fixture
def compare(kbit, student, tmp_path):
    """Checks kbit's log against TRL's, and gives the relative error of the adapter's change."""

    def run(teacher, loaded_teacher, changes, *options, targets=ALL_LINEAR):
        start, ours, settings = tmp_path / "start", tmp_path / "ours", COMMON | changes
        model = make_adapter(oracle.load(student, "nf4"), start, **targets)
        for module in model.modules():
            if state := getattr(getattr(module, "weight", None), "quant_state", None):
                state.dtype = model.dtype
        kbit(
            *("train", student, "--method", "distill", "--teacher-model-name-or-path", teacher),
            *("--adapter", start, "-o", ours, "--data", write_rows(tmp_path / "rows.jsonl", ROWS)),
            *(*FORMATS["nf4"], *EXACT, *as_options(settings), *options),
        )
        quiet = {"save_strategy": "no", "disable_tqdm": True, "gradient_checkpointing": False}
        trainer = DistillationTrainer(
            model,
            teacher_model=loaded_teacher,
            args=DistillationConfig(
                tmp_path / "trl", use_cpu=True, bf16=False, **quiet, **settings
            ),
            train_dataset=Dataset.from_list(ROWS),
            processing_class=PreTrainedTokenizerFast.from_pretrained(student, pad_token="</s>"),
        )
        # TRL casts the adapter of a quantized model to bfloat16.
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()
        model.load_adapter(start, "default", is_trainable=True)
        trainer.train()

        assert len(history(ours)) == settings["max_steps"]
        for own, theirs in zip(history(ours), trainer.state.log_history, strict=False):
            names = ["loss", "grad_norm", "num_tokens"]
            names += [name for name in theirs if name.startswith("completions/")]
            # TRL averages the entropy over batches, and not over tokens.
            names += [] if "gradient_accumulation_steps" in settings else ["entropy"]
            expected = {name: theirs[name] for name in names}
            assert {name: own[name] for name in names} == pytest.approx(expected, 1e-3, 1e-6)

        before, actual = load_file(start / WEIGHTS), load_file(ours / WEIGHTS)
        wanted = get_peft_model_state_dict(model)
        load_in_peft(oracle.load(student, "nf4"), ours)
        trained = [name for name in before if "lora_" in name]
        return max((actual[k] - wanted[k]).norm() / (before[k] - wanted[k]).norm() for k in trained)

    return run


@pytest.mark.parametrize(
    "changes",
    [
        {"beta": 0.0},
        {"beta": 0.5, "temperature": 0.7},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3},
    ],
    ids=["forward", "mixed", "reverse"],
)
def test_updates_and_metrics_follow_trl(compare, narrower, figure, changes):
    distance = compare(narrower, oracle.load(narrower), changes)
    figure(f"distillation with {changes}: updates within {distance:.1e} of TRL's")
    assert distance < 1e-3


def test_the_students_own_name_means_its_unquantized_weights(compare, student):
    assert compare(student, oracle.load(student), {"beta": 0.2}) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["adapter", "checkpoint", "option"])
def test_quantized_teachers(compare, narrower, quantize, tmp_path, kind):
    loaded = oracle.load(narrower, "fp4")
    for module in loaded.modules():
        if state := getattr(getattr(module, "weight", None), "quant_state", None):
            state.dtype = loaded.dtype
    if kind == "adapter":
        teacher, options = tmp_path / "teacher", []
        loaded = make_adapter(oracle.load(narrower), teacher, **ALL_LINEAR).merge_and_unload()
    elif kind == "checkpoint":
        teacher, options = quantize(narrower, *FORMATS["fp4"]), []
    else:
        teacher, options = narrower, ["--teacher-quant", "nf4"]
        loaded = oracle.load(narrower, "nested")
    assert compare(teacher, loaded, {}, *options) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "granite", "qwen3.5"])
def test_teachers_of_other_families(compare, family, name):
    """These cap their logits, scale them, and have recurrent layers."""
    teacher = family(name)
    assert compare(teacher.folder, teacher.load(teacher.folder), {"beta": 0.5}) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("method", ["plain", "calibrated"])
def test_smollm2_recovers_from_its_quantization(
    kbit, smollm2, wikitext, quantize, figure, tmp_path, method
):
    """The student goes on from the first words of instruction data, and never sees WikiText."""
    data = SHARED_DATA / "sft/alpaca-style.json"
    student = smollm2 if method == "plain" else quantize(smollm2, "--calibration-data", data)
    trained = kbit.json(
        *("train", student, "--method", "distill", "--teacher-model-name-or-path", smollm2),
        *("--data", data, "--raw", "--prompt-template", "{{ output.split()[:4] | join(' ') }}"),
        *("--beta", 0, "--max-completion-length", 96, "--generation-batch-size", 32),
        *("--per-device-train-batch-size", 4, "--max-steps", 120, "--warmup-steps", 3),
        *("--learning-rate", 1e-3 if method == "plain" else 3e-4, "--lora-dropout", 0),
        *("-o", tmp_path / "recovered"),
    )
    text = ["--text", wikitext, "--max-windows", 20, "--against", smollm2]
    before, after = (
        kbit.json("eval", model, *text)["kl"] for model in (student, tmp_path / "recovered")
    )
    figure(
        f"distilling SmolLM2-135M into its {method} NF4 copy: KL on WikiText-2 from {before:.3f} "
        f"to {after:.3f} ({after / before - 1:+.0%}), in {trained['seconds']:.0f} s"
    )
    assert after < before * (2 / 3 if method == "plain" else 1)
