"""Models that are split between a GPU and the host, against the CPU and against their plans."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support.checkpoints import edit_json, write_byte_tokenizer, write_rows
from support.program import PACKAGE_FOLDER, ROOT, SHARED_DATA
from support.rollouts import PROMPTS, reward, small_steps
from support.serving import serving, write_adapter
from support.tiny_configs import ALL
from support.training import ADAPTER

PROSE = ROOT / "tests/parity/prose.txt"
QWEN = SHARED_DATA / "new-families/configs/Qwen3.5-35B-A3B"
EXACT = ["--compute-dtype", "float32"]
GREEDY = ["--max-tokens", 4, "--temperature", 0, *EXACT]
ONE_STEP = ["--max-steps", 1, "--optim", "sgd", "--learning-rate", 1, "--lora-r", 2, *EXACT]
DESKTOP = ["--assume-gpu-memory", "12GB", "--max-host-memory", "32GB"]
MIB = 1 << 20


def on_host(plan):
    return {module["name"] for module in plan["modules"] if module["device"] == "cpu"}


def text_rows(path, tokens):
    text = PROSE.read_text().encode("ascii", "ignore").decode()
    return write_rows(path, [{"text": (text * (1 + tokens // len(text)))[: tokens - 2]}])


def assert_same_update(ours, theirs):
    """Every B matrix starts at zero, so after one step it is the update."""
    actual, wanted = (
        np.concatenate([tensors[key].ravel() for key in sorted(tensors) if "lora_B" in key])
        for tensors in (load_file(ours / ADAPTER), load_file(theirs / ADAPTER))
    )
    assert np.linalg.norm(actual - wanted) < 1e-3 * np.linalg.norm(wanted)


def test_inspect_shows_where_each_module_runs(gpu, kbit, tiny):
    whole = gpu.json("inspect", tiny, "--context", 64)
    assert {module["device"] for module in whole["modules"]} == {"cuda:0"}
    assert whole["memory"]["host"]["weights"] == 0
    for name in ("--gpu-layers", "--n-gpu-layers", "-ngl"):
        plan = gpu.json("inspect", tiny, name, 1)
        assert on_host(plan) == {"model.embed_tokens"} | {
            m["name"] for m in plan["modules"] if ".1." in m["name"] and "_proj" in m["name"]
        }
    assert plan["model"]["gpu_layers"] == 1
    assert plan["model"]["offloaded_bytes"] == plan["memory"]["host"]["weights"] > 0
    table = gpu("inspect", tiny, "-ngl", 1).stdout
    assert all(word in table for word in ("device", "cuda:0", "host ", "--gpu-layers 1"))
    assert not on_host(gpu.json("inspect", tiny, "-ngl", 99, "--cpu-moe"))

    assert kbit.json("inspect", tiny)["memory"]["host"] is None
    assert "no effect on a CPU" in kbit("inspect", tiny, "--cpu-moe").stderr


def test_a_model_that_does_not_fit_is_placed_and_answers_alike(gpu, kbit, deep):
    small = ["--max-model-len", 32, "--max-num-batched-tokens", 32, "--max-num-seqs", 1, *GREEDY]
    budget = gpu.json("inspect", deep, *small[:6], *EXACT)["memory"]["total"] - MIB
    ours = gpu("run", deep, "Hi", "--raw", *small, "--max-memory", budget, "--json")
    answer = json.loads(ours.stdout)
    assert 0 < answer["model"]["gpu_layers"] < 32
    assert f"--gpu-layers {answer['model']['gpu_layers']}" in ours.stderr
    assert answer["text"] == kbit.json("run", deep, "Hi", "--raw", *small)["text"]

    refused = ["run", deep, "Hi", *small, "--max-memory", budget]
    assert "would fit without --gpu-layers" in gpu.error(*refused, "--gpu-layers", 32)
    assert "(--max-host-memory)" in gpu.error(*refused, "--max-host-memory", "1MB")


def test_what_cannot_work_is_refused(gpu, kbit, tiny):
    assert "single rank" in gpu.error("inspect", tiny, "--gpu-layers", 1, "-tp", 2)
    assert "both given" in gpu.error("inspect", tiny, "--cpu-moe", "--n-cpu-moe", 1)
    assert "nothing can run" in kbit.error("run", tiny, "Hi", *DESKTOP)
    assert "--device is cpu" in kbit.error("inspect", tiny, *DESKTOP, "--device", "cpu")


@pytest.fixture
def qwen(tmp_path):
    if not QWEN.exists():
        pytest.skip("needs ../shared/data")
    folder = tmp_path / "qwen"
    folder.mkdir()
    shutil.copyfile(QWEN / "config.json", folder / "config.json")
    write_byte_tokenizer(folder)
    return [folder, "--load-format", "dummy", *DESKTOP]


def assert_fits_a_desktop(memory):
    assert memory["total"] <= memory["budget"] < 12e9
    assert memory["host"]["total"] <= memory["host"]["budget"] == 32e9
    # The card is well used, and the weights are held once: 35B in NF4, and a 16-bit LM head.
    assert memory["total"] > 0.85 * memory["budget"]
    # NF4 takes 4.25 bits for each of about 34.6 billion weights.
    assert 18.4e9 < memory["weights"] + memory["host"]["weights"] < 21e9


def test_qwen_35b_is_planned_for_serving_on_a_desktop(kbit, qwen):
    plan = kbit.json("inspect", *qwen, "--context", 32768)
    assert plan["memory"]["fits"]
    assert_fits_a_desktop(plan["memory"])
    assert plan["model"]["gpu_layers"] == 40
    assert 0 < plan["model"]["n_cpu_moe"] < 40
    assert all(".experts." in name or "embed_tokens" in name for name in on_host(plan))


@pytest.mark.parametrize("tokens", [2048, pytest.param(8192, marks=pytest.mark.slow)])
def test_qwen_35b_is_planned_for_training_on_a_desktop(kbit, qwen, tmp_path, tokens):
    data = text_rows(tmp_path / "rows.jsonl", tokens)
    plan = kbit.json("train", *qwen, "--data", data, "--max-length", tokens, "--dry-run")
    assert plan["memory"]["fits"]
    assert plan["memory"]["pass_tokens"] == tokens
    assert_fits_a_desktop(plan["memory"])
    assert plan["estimated_seconds"] is None


def test_long_rows_move_their_activations_to_the_host(kbit, deep, tmp_path):
    command = ["train", deep, "--data", text_rows(tmp_path / "rows.jsonl", 30000), "--dry-run"]
    command += ["--max-length", 30000, "--gradient-checkpointing", "--assume-gpu-memory", "8GB"]
    roomy = kbit.json(*command)["memory"]
    assert roomy["host"]["activations"] == 0
    tight = kbit.json(*command, "--max-memory", roomy["total"] - MIB)["memory"]
    assert tight["fits"]
    assert tight["host"]["activations"] == 32 * 30000 * 128 * 4
    assert tight["host"]["weights"] == 0


def test_a_plan_that_does_not_fit_names_the_cure(kbit, tiny, tmp_path):
    command = ["train", tiny, "--data", text_rows(tmp_path / "rows.jsonl", 50), "--dry-run"]
    assert "--lora-r" in kbit(*command, *DESKTOP, "--max-memory", "1MB").stderr
    assert "--lora-r" not in kbit(*command, *DESKTOP).stderr


def test_an_assumed_size_needs_a_unit(kbit, tiny):
    assert "as in 12GB" in kbit.error("inspect", tiny, "--assume-gpu-memory", 12)


def test_adapters_share_a_batch_on_a_split_model(gpu, tiny, tmp_path):
    adapter = write_adapter(tmp_path / "a", tiny, 4, 1)
    options = [*EXACT, "--max-model-len", 64, "--lora-modules", f"a={adapter}"]

    def scores(*device):
        with serving(gpu, tiny, *device, *options) as server:
            return [
                server.complete(prompt, model="a", max_tokens=2, echo=True, logprobs=0)["logprobs"]
                for prompt in ("Hi", "A prompt that is long enough to be streamed.")
            ]

    for ours, expected in zip(scores("-ngl", 1), scores("--device", "cpu"), strict=True):
        wanted = expected["token_logprobs"][1:]
        assert ours["token_logprobs"][1:] == pytest.approx(wanted, abs=1e-3)


def method_options(method, tiny, folder):
    """The data and options of one step of a method, or of SFT with another kind of adapter."""
    pairs = [{"prompt": f"row {i}:", "chosen": " yes" * 9, "rejected": " no"} for i in range(2)]
    rows = {
        "dpo": pairs,
        "reward": pairs,
        "kto": [{"prompt": "row", "completion": f" {i}", "label": i == 0} for i in range(2)],
        "classify": [{"text": f"row {i}", "label": i} for i in range(2)],
    }
    if method in rows:
        return ["--method", method, "--data", write_rows(folder / "rows.jsonl", rows[method])]
    adapters = {
        "sft": [],
        "dora": ["--use-dora"],
        "embedding": ["--lora-target-modules", "embed_tokens", "down_proj", "lm_head"],
    }
    if method in adapters:
        return ["--data", text_rows(folder / "rows.jsonl", 40), *adapters[method]]
    options = ["--method", method, "--data", write_rows(folder / "rows.jsonl", PROMPTS[:2])]
    if method == "distill":
        return [*options, "--teacher-model-name-or-path", tiny, "--max-completion-length", 3]
    scoring = ["--reward-funcs", reward("checksum", folder / "log.jsonl")]
    return [*options, *small_steps("--max-completion-length", 3, *scoring, *ONE_STEP)]


OTHER_METHODS = ["dora", "embedding", "dpo", "kto", "grpo", "rloo", "distill", "classify", "reward"]


@pytest.mark.parametrize(
    "method", ["sft", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_METHODS)]
)
def test_every_method_follows_the_cpu(gpu, kbit, tiny, tmp_path, method):
    command = ["train", tiny, *method_options(method, tiny, tmp_path), *ONE_STEP]
    assert "stay in host memory" in gpu(*command, "-ngl", 1, "-o", tmp_path / "gpu").stderr
    kbit(*command, "-o", tmp_path / "cpu")
    assert_same_update(tmp_path / "gpu", tmp_path / "cpu")


@pytest.mark.slow
def test_a_large_teacher_moves_to_the_host_first(gpu, kbit, tiny, deep, tmp_path):
    command = ["train", tiny, *method_options("distill", deep, tmp_path), *ONE_STEP]
    budget = gpu.json(*command, "--dry-run")["memory"]["total"] - 10 * MIB
    assert gpu.json(*command, "--max-memory", budget, "--dry-run")["memory"]["host"]["weights"] > 0
    log = gpu(*command, "--max-memory", budget, "-o", tmp_path / "gpu").stderr
    assert "--gpu-layers" not in log
    kbit(*command, "-o", tmp_path / "cpu")
    assert_same_update(tmp_path / "gpu", tmp_path / "cpu")


@pytest.mark.slow
def test_a_draft_model_stays_on_the_gpu_beside_a_split_one(gpu, kbit, tiny, deep):
    options = ["--max-model-len", 64, "--max-num-batched-tokens", 32, "--max-num-seqs", 1, *EXACT]
    drafted = [*options, "--draft-model", tiny]
    budget = gpu.json("inspect", deep, *options)["memory"]["total"]
    question = ["run", deep, "Hi", "--raw", "--max-tokens", 8, "--temperature", 0]
    answer = gpu.json(*question, *drafted, "--max-memory", budget)
    assert answer["model"]["offloaded_bytes"] > 0
    assert answer["text"] == kbit.json(*question, *options)["text"]


@pytest.mark.slow
def test_python_generates_and_trains_on_one_split_model(gpu, tiny, tmp_path):
    script = f"""
import kbit
model = kbit.load({str(tiny)!r}, gpu_layers=1, max_model_len=64)
assert (model.info.gpu_layers, model.info.device) == (1, "cuda:0") and model.info.offloaded_bytes
before = model.generate("Hi", max_tokens=3, temperature=0).text
kbit.train(model, data={str(text_rows(tmp_path / "rows.jsonl", 40))!r}, max_steps=1,
           output_dir={str(tmp_path / "adapter")!r})
assert model.generate("Hi", max_tokens=3, temperature=0).text == before
"""
    environment = gpu.environment | {"PYTHONPATH": str(PACKAGE_FOLDER)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_every_family_gives_the_logits_of_the_cpu(gpu, kbit, tmp_path, name):
    from support.families import make

    folder = make(tmp_path, name).folder
    # Of these 40 tokens, 32 are streamed and 8 are multiplied by the CPU.
    options = ["--text", PROSE, "--context", 40, "--max-windows", 1, *EXACT]
    options += ["--max-num-batched-tokens", 32, "--gpu-layers", 0]
    for program, saved in [(gpu, "ours"), (kbit, "theirs")]:
        program("eval", folder, *options, "--save-logits", tmp_path / saved)
    ours, theirs = (load_file(tmp_path / saved)["logits"] for saved in ("ours", "theirs"))
    assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


def anonymous_bytes(process):
    """The resident memory that is not a file's, and so cannot be reclaimed. 0 after the end."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int((status.partition("RssAnon:")[2] or "0").split()[0]) * 1024


CARD_MIB = 49
#: cuBLASLt takes this much of the card before a budget is made.
WORKSPACE_BYTES = 32 * MIB


@pytest.fixture(scope="module")
def twice_the_card(kbit, tiny, tmp_path_factory):
    """A checkpoint in NF4, and one of the same width with a single layer."""
    root = tmp_path_factory.mktemp("large")
    shutil.copytree(tiny, root / "config", ignore=shutil.ignore_patterns("*.safetensors"))
    for name, layers in [("large", 94), ("shallow", 1)]:
        sizes = {"hidden_size": 512, "intermediate_size": 1024}
        sizes |= {"num_attention_heads": 8, "num_key_value_heads": 1}
        edit_json(root / "config/config.json", num_hidden_layers=layers, dtype="bfloat16", **sizes)
        kbit("quantize", root / "config", "--load-format", "dummy", "-o", root / name)
    assert (root / "large/model.safetensors").stat().st_size > 2 * CARD_MIB * MIB
    return root / "large", root / "shallow"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "train"])
def test_a_model_twice_the_cards_size_stays_within_both_plans(
    emulated, twice_the_card, tmp_path, figure, command
):
    report = tmp_path / "peak"
    small = emulated.with_variables(KBIT_EMULATED_MEMORY=CARD_MIB)
    card = small.with_variables(KBIT_EMULATED_REPORT=report)
    data = text_rows(tmp_path / "rows.jsonl", 34)

    def serve(model, *placement):
        options = [
            *placement,
            "--max-model-len",
            64,
            "--max-num-batched-tokens",
            32,
            "--max-num-seqs",
            1,
        ]
        with serving(card, model, *options, "--gpu-memory-utilization", 1) as server:
            assert server.complete("x" * 33, max_tokens=3, ignore_eos=True)["finish_reason"]
            resident = anonymous_bytes(server.process)
        return small.json("inspect", model, *options)["memory"], resident

    def train(model, *placement):
        words = [
            "train",
            model,
            *placement,
            "--data",
            data,
            "--max-steps",
            1,
            "--lora-r",
            1,
            "--optim",
            "sgd",
        ]
        words += ["--lora-target-modules", "q_proj", "--no-train-untrained-tokens"]
        with card.start(*words, "-o", tmp_path / model.name, "--json") as process:
            resident = 0
            while process.poll() is None:
                resident = max(resident, anonymous_bytes(process))
                time.sleep(0.02)
            assert process.returncode == 0, process.stderr.read().decode()
            return json.load(process.stdout)["memory"], resident

    # The emulated card's memory is a part of the process, and the shallow model shows what else the
    # emulator and the program take.
    run = {"serve": serve, "train": train}[command]
    shallow_plan, shallow_resident = run(twice_the_card[1], "--gpu-layers", 0)
    plan, resident = run(twice_the_card[0])
    on_card, host = int(report.read_text()), plan["host"]
    used = on_card - WORKSPACE_BYTES
    growth = resident - shallow_resident
    planned = host["total"] - shallow_plan["host"]["total"]
    figure(
        f"{command}: {used / MIB:.1f} MiB of the card, {plan['total'] / MIB:.1f} planned; the "
        f"process grew by {growth / MIB:.1f} MiB, {planned / MIB:.1f} planned for the host"
    )
    assert plan["fits"]
    assert host["weights"] > CARD_MIB * MIB
    # The budget leaves out cuBLASLt's workspace, and what the card's pools may hold unused.
    assert plan["weights"] < used
    assert on_card <= plan["total"] + CARD_MIB * MIB - plan["budget"]
    # The CPU's weights are in huge pages, which it faults in a few at a time.
    assert growth <= planned + plan["total"] + 6 * MIB
