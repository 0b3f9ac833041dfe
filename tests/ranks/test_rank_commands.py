"""The commands on several ranks, against the same commands on one."""

import ipaddress
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import edit_json, read_json
from support.program import PATIENCE_SECONDS
from support.ranks import LOCAL, launched, processes_of
from support.serving import serving, write_adapter

EXACT = ["--compute-dtype", "float32"]
SAMPLED = ["--max-tokens", 20, "--temperature", 0.8, "--seed", 1, *EXACT, "--json"]


def under_mpirun(kbit, *words):
    with launched(kbit, [*LOCAL, *words], text=True) as process:
        out, log = process.communicate(timeout=PATIENCE_SECONDS)
    return process.returncode, out, log


def test_run_starts_its_ranks_or_joins_a_launchers(kbit, tiny):
    expected = kbit.json("run", tiny, ": -x --mca", *SAMPLED, piped="more")
    own = kbit.json("run", tiny, ": -x --mca", *SAMPLED, "-tp", 2, piped="more")
    assert (own["prompt_ids"], own["ids"]) == (expected["prompt_ids"], expected["ids"])
    assert own["model"]["tensor_parallel_size"] == 2
    assert own["model"]["memory_bytes"] < 0.65 * expected["model"]["memory_bytes"]
    assert own["model"]["threads"] == max(1, expected["model"]["threads"] // 2)

    status, out, log = under_mpirun(kbit, "-n", 2, "kbit", "run", tiny, "Hi", *SAMPLED, "-tp", 2)
    assert status == 0, log
    assert json.loads(out)["ids"] == kbit.json("run", tiny, "Hi", *SAMPLED)["ids"]


def listening_addresses(processes):
    """The local addresses of these processes' TCP listeners and UDP sockets."""
    files = {
        str(path.readlink()) for pid in processes for path in Path(f"/proc/{pid}/fd").iterdir()
    }
    for table in Path("/proc/net").glob("[tu][cd]p*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if f"socket:[{row[9]}]" in files and (row[3] == "0A" or "udp" in table.name):
                words = np.frombuffer(bytes.fromhex(row[1].split(":")[0]), ">u4")
                yield ipaddress.ip_address(words.astype("=u4").tobytes())


def test_own_ranks_listen_on_loopback_only(kbit, tiny):
    with serving(kbit, tiny, "-tp", 2):
        addresses = list(listening_addresses(processes_of(kbit)))
    # The server has one, and mpirun has those of PMIx and of its own daemons.
    assert len(addresses) >= 3
    assert all(address.is_loopback for address in addresses), addresses


def test_the_launcher_belongs_to_the_loaded_library(kbit, tiny):
    with serving(kbit, tiny, "-tp", 2) as server:
        loaded = Path(f"/proc/{server.process.pid}/maps").read_text()
        programs = {Path(f"/proc/{pid}/exe").resolve().parent for pid in processes_of(kbit)}
    folder = Path(shutil.which("mpirun", path=kbit.environment["PATH"])).resolve().parent
    assert folder in programs
    assert re.search(f"{re.escape(str(folder.parent))}/lib.*/libmpi\\.so", loaded)


def test_the_first_rank_runs_the_draft_model(kbit, deep, tiny):
    words = ["run", deep, "Hi", "--max-tokens", 64, "--no-speculative", "-tp", 2]
    assert kbit.json(*words, "--draft-model", tiny)["ids"] == kbit.json(*words)["ids"]


@pytest.mark.parametrize("command", ["quantize", "merge", "export"])
def test_only_the_first_rank_writes_a_model(kbit, tiny, tmp_path, command):
    output = tmp_path / ("out.gguf" if command == "export" else "out")
    status, out, log = under_mpirun(
        kbit, "-n", 2, "kbit", command, tiny, "-o", output, "-tp", 2, "--json"
    )
    assert status == 0, log
    assert json.loads(out)["bytes"] > 0
    assert log.count("writes nothing") == 1


@pytest.mark.parametrize("command", ["quantize", "merge", "export"])
@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({"SLURM_PROCID": 1}, []),
        ({"SLURM_PROCID": 1}, ["-tp", 2]),
        ({"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 4}, []),
        ({"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2}, []),
        ({"PMI_RANK": 2, "PMI_SIZE": 3}, ["-tp", 2]),
    ],
)
def test_an_independent_task_writes_its_output(kbit, tiny, tmp_path, command, variables, options):
    output = tmp_path / ("out.gguf" if command == "export" else "out")
    kbit.with_variables(**variables)(command, tiny, "-o", output, *options)
    assert (output if command == "export" else output / "model.safetensors").stat().st_size > 0


def test_inspect_plans_for_one_rank_of_several_and_bench_runs(kbit, tiny):
    plan = kbit.json("inspect", tiny, "-tp", 2)
    result = kbit.json("bench", tiny, "-tp", 2, "--prompt-tokens", 8, "--max-tokens", 0)
    assert plan["memory"]["weights"] == result["model"]["memory_bytes"]
    assert 2 * plan["memory"]["cache"] == kbit.json("inspect", tiny)["memory"]["cache"]
    assert "Open MPI" in kbit.json("doctor")["mpi"]


def test_refusals(kbit, tiny, tmp_path):
    run = ["run", tiny, "Hi", "-tp"]
    assert "between 1 and 2" in kbit.error(*run, 3)
    assert "1 or more" in kbit.error(*run, 2, "--distributed-timeout-seconds", 0)
    assert "libopenmpi-dev" in kbit.with_variables(KBIT_MODULES=tmp_path).error(*run, 2)
    assert "the launcher started 3" in kbit.with_variables(PMI_SIZE=3).error(*run, 2)


def test_a_launcher_without_the_option_is_noticed(kbit, tiny):
    assert (
        "add --tensor-parallel-size 3"
        in kbit.with_variables(PMI_SIZE=3)("run", tiny, "Hi", *SAMPLED).stderr
    )


def test_a_timeout_without_ranks_is_noticed(kbit, tiny):
    run = ["run", tiny, "Hi", *SAMPLED]
    assert "no effect with one rank" in kbit(*run, "--distributed-timeout-seconds", 5).stderr
    assert "no effect with one rank" not in kbit(*run).stderr


def test_idle_copies_are_noticed(kbit, tiny, rows):
    train = ["train", tiny, "--data", rows, "--dry-run", "--per-device-train-batch-size", 2]
    assert "at most 2 rows for 3 copies" in kbit(*train, "-dp", 3).stderr
    assert "stay idle" not in kbit(*train, "-dp", 4, "--gradient-accumulation-steps", 2).stderr


@pytest.mark.parametrize("command", ["quantize", "export"])
def test_writing_a_model_takes_one_rank(kbit, tiny, tmp_path, command):
    def written(name, *options):
        output = tmp_path / name / "model.gguf"
        log = kbit(command, tiny, "-o", output, *options).stderr
        return (output / "model.safetensors" if output.is_dir() else output).read_bytes(), log

    ours, log = written("two", "-tp", 2)
    assert "-tp has no effect" in log
    assert ours == written("one")[0]


@pytest.mark.parametrize("change", ["weights differ", "config.json differs", "no folder"])
def test_ranks_must_find_the_same_model(kbit, tiny, tmp_path, change):
    for host in "ab":
        other = shutil.copytree(tiny, tmp_path / host / "the model")
    if change == "weights differ":
        tensors = load_file(other / "model.safetensors")
        tensors["model.layers.1.mlp.up_proj.weight"] *= 1.01
        save_file(tensors, other / "model.safetensors")
    elif change == "no folder":
        shutil.rmtree(other)
    else:
        edit_json(other / "config.json", rope_theta=500)
    run = ["kbit", "run", "./the model", "Hi", "-tp", 2]
    first, second = (["-n", 1, "-wdir", tmp_path / host, *run] for host in "ab")
    quickly = ["--mca", "odls_base_sigkill_timeout", 0]
    status, out, log = under_mpirun(kbit, *quickly, *first, ":", *second)
    assert (status, out) == (1, "")
    assert "error: rank 1 on" in log
    assert change in log


def test_the_server_answers_as_one_rank_does(kbit, tiny, tmp_path):
    for seed, name in enumerate("abc"):
        write_adapter(tmp_path / name, tiny, 4 + seed, seed)
    options = [*EXACT, "--runtime-lora-dir", tmp_path, "--lora-modules"]
    options += [f"{name}={tmp_path / name}" for name in "ab"]

    def answers(ranks):
        with serving(kbit, tiny, *options, "-tp", ranks) as server, ThreadPoolExecutor() as pool:

            def ask(model):
                return server.complete("x" * 70, model=model, max_tokens=12, logprobs=1)

            together = list(pool.map(ask, "mabmab"))
            assert together[:3] == together[3:] == [ask(model) for model in "mab"]
            swap = {"lora_name": "a", "lora_path": str(tmp_path / "c"), "load_inplace": True}
            assert server.request("POST", "/v1/load_lora_adapter", swap).status == 200
            return [choice["logprobs"]["token_logprobs"] for choice in [*together[:3], ask("a")]]

    expected = answers(1)
    assert len(set(map(tuple, expected))) == 4
    np.testing.assert_allclose(answers(2), expected, atol=1e-4)


def losses_in(folder):
    log = read_json(folder / "trainer_state.json")["log_history"]
    return [entry.get("loss", entry.get("eval_loss")) for entry in log]


@pytest.fixture
def train(kbit, tiny, rows, tmp_path):
    def run(name, *options):
        steps = "--max-steps 10 --learning-rate 3e-3 --save-steps 5 --eval-fraction 0.2".split()
        kbit("train", tiny, "--data", rows, "-o", tmp_path / name, *steps, *EXACT, *options)
        return tmp_path / name

    return run


@pytest.mark.parametrize("ranks", ["-tp 2", "--data-parallel-size 2", "-tp 2 -dp 2"])
def test_training_follows_one_rank(train, figure, ranks):
    one, several = train("one"), train("several", *ranks.split())
    gap = np.abs(np.subtract(losses_in(several), losses_in(one))).max()
    figure(f"ten steps with {ranks}: losses differ by {gap:.1e} at most")
    assert gap <= 1e-4
    assert losses_in(one)[-1] < losses_in(one)[0] - 0.5
    assert {path.name for path in several.iterdir()} == {path.name for path in one.iterdir()}
    ours, theirs = (load_file(folder / "adapter_model.safetensors") for folder in (several, one))
    assert {key: ours[key].shape for key in ours} == {key: theirs[key].shape for key in theirs}


def test_a_checkpoint_resumes_at_other_rank_counts(kbit, train, rows):
    whole = train("whole", "-tp", 2, "--use-dora")
    resume = ["--use-dora", "--resume-from-checkpoint", whole / "checkpoint-5"]
    for name, ranks in {"one": [], "replicas": ["-dp", 2]}.items():
        np.testing.assert_allclose(
            losses_in(train(name, *resume, *ranks)), losses_in(whole), atol=1e-4
        )
    again = train("again", *resume, "-tp", 2) / "adapter_model.safetensors"
    assert again.read_bytes() == (whole / again.name).read_bytes()

    one, two = (kbit.json("eval", whole, "--data", rows, *EXACT, "-tp", n) for n in (1, 2))
    assert two["loss"] == pytest.approx(one["loss"], abs=1e-5)
    assert two["base"]["loss"] == pytest.approx(one["base"]["loss"], abs=1e-5)


def test_ranks_compare_models_with_different_bases(kbit, tiny, deep, tmp_path):
    write_adapter(tmp_path / "adapter", tiny, 2, 0)
    (tmp_path / "rows.csv").write_text("question,answer\nWhy?,Because\n")
    words = ["eval", tmp_path / "adapter", deep, tiny, "--data", tmp_path / "rows.csv", *EXACT]
    words += ["--metric", "f1", "--max-tokens", 4]
    one, two = (kbit.json(*words, "-tp", ranks)["models"] for ranks in (1, 2))
    assert [m["answers"] for m in two] == [m["answers"] for m in one]
    assert [m["loss"] for m in two] == pytest.approx([m["loss"] for m in one], abs=1e-4)
