"""Distillation from the command line: teachers, planning, resuming and refusals."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import VOCABULARY, edit_json, read_json
from support.rollouts import PROMPTS, history
from support.training import ADAPTER, assert_same_run

TEACHER = "--teacher-model-name-or-path"


@pytest.fixture
def distill(command, tiny):
    """The words that distil `teacher` into the folder of this name."""

    def words(name, *options, teacher=tiny, steps=3):
        sizes = ["--max-completion-length", 8, "--max-steps", steps, "--logging-steps", 1]
        chosen = ["--method", "distill", *([TEACHER, teacher] if teacher else [])]
        return command(name, *chosen, *sizes, *options, rows=PROMPTS)

    return words


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "teacher")


def resize_vocabulary(folder, rows):
    tensors = load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.resize(tensors[name], (rows, tensors[name].shape[1]))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", vocab_size=rows)


def test_the_held_out_divergence_falls(kbit, distill, tmp_path):
    options = ["--learning-rate", 1e-3, "--eval-fraction", 0.3]
    kbit(*distill("run", *options, "--quant", "fp4", "--beta", 0, steps=20))
    first, *_, last = history(tmp_path / "run", "eval_loss")
    assert first["step"] == 0
    assert 0 < last["eval_loss"] < first["eval_loss"]
    assert last["eval_entropy"] > 0
    assert not any(b"so it goes" in file.read_bytes() for file in (tmp_path / "run").glob("*.*"))


def test_a_resumed_run_changes_no_bit_and_needs_the_same_teacher(kbit, distill, copy, tmp_path):
    options = ["--save-steps", 1, "--eval-fraction", 0.2, "--lora-dropout", 0.1, "--beta", 0.5]
    kbit(*distill("whole", *options))
    options += ["--resume-from-checkpoint", tmp_path / "whole/checkpoint-1"]
    kbit(*distill("resumed", *options, teacher=copy))
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    assert "teacher" in kbit.error(*distill("other", *options, "--teacher-quant", "int8"))


def test_activation_checkpointing_changes_no_bit(kbit, distill, tmp_path):
    kbit(*distill("saved"))
    kbit(*distill("again", "--gradient-checkpointing"))
    assert (tmp_path / "saved" / ADAPTER).read_bytes() == (
        tmp_path / "again" / ADAPTER
    ).read_bytes()


def test_a_trained_adapter_teaches_on_its_quantized_base(kbit, distill, tmp_path):
    kbit(*distill("teacher", "--quant", "fp4", "--learning-rate", 0.01))
    same = ["--adapter", tmp_path / "teacher", "--compute-dtype", "float32"]
    result = kbit(*distill("student", *same, teacher=tmp_path / "teacher", steps=1))
    assert "(fp4)" in result.stderr
    assert abs(history(tmp_path / "student")[0]["loss"]) < 1e-6


def test_rows_that_pad_the_teachers_head_are_left_out(kbit, distill, copy, tmp_path):
    resize_vocabulary(copy, VOCABULARY + 62)
    kbit(*distill("plain"))
    kbit(*distill("padded", teacher=copy))
    assert history(tmp_path / "plain") == history(tmp_path / "padded")


def test_the_plan_counts_the_teacher(kbit, distill, tiny, deep, tmp_path):
    def plan(teacher, *options):
        return kbit.json(*distill("run", "--dry-run", *options, teacher=teacher))

    small, large = plan(tiny), plan(deep)
    more = large["memory"]["teacher"] - small["memory"]["teacher"]
    files = [(folder / "model.safetensors").stat().st_size for folder in (tiny, deep)]
    assert more == pytest.approx(files[1] - files[0], 0.05)
    assert large["memory"]["total"] - small["memory"]["total"] == more
    assert plan(deep, "--teacher-quant", "nf4")["memory"]["teacher"] < more / 2
    assert not (tmp_path / "run").exists()
    budget = ["--max-memory", small["memory"]["total"]]
    assert "teacher" in kbit.error(*distill("run", *budget, teacher=deep))


def test_a_teacher_with_nothing_to_teach_gets_a_warning(kbit, distill):
    assert "nothing to learn" in kbit(*distill("same", "--quant", "none")).stderr
    assert "nothing to learn" not in kbit(*distill("quantized")).stderr


def test_other_vocabularies_are_refused(kbit, distill, copy):
    def rename(old, new):
        text = (copy / "tokenizer.json").read_text()
        (copy / "tokenizer.json").write_text(text.replace(old, new))

    rename('"<s>"', '"<start>"')
    edit_json(copy / "tokenizer_config.json", bos_token="<start>")
    assert "other special tokens" in kbit(*distill("run", "--dry-run", teacher=copy)).stderr

    tokenizer = read_json(copy / "tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "is 'b', not 'a'" in kbit.error(*distill("run", teacher=copy))

    resize_vocabulary(copy, 200)
    assert f"it has 200 tokens, not {VOCABULARY}" in kbit.error(*distill("run", teacher=copy))


def test_bad_options_are_refused(kbit, distill, copy, tmp_path):
    assert TEACHER in kbit.usage_error(*distill("run", teacher=None))
    assert "from 0" in kbit.error(*distill("run", "--beta", 1.5))
    assert "the teacher" in kbit.error(*distill("run", teacher=tmp_path / "absent"))
    assert "--teacher-quant" in kbit.usage_error(*distill("run", "--teacher-quant", "nf3"))
    assert "--num-generations" in kbit.usage_error(*distill("run", "--num-generations", 4))
    edit_json(copy / "config.json", max_position_embeddings=40)
    assert "made for 40 positions" in kbit.error(*distill("run", teacher=copy))
    kbit.error(*distill("teacher", "--overwrite", teacher=copy))
    assert (copy / "model.safetensors").exists()
    assert not (tmp_path / "run").exists()
