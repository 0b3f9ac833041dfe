"""The check before a GPU's first use, with faults injected into the emulated device."""

import shutil

import pytest

ANSWER = ["Hi", "--max-tokens", 8, "--temperature", 0]
STAGES = ["prefill", "graph replay", "batch", "training step"]


@pytest.fixture
def unchecked(emulated, tmp_path):
    return emulated.with_variables(XDG_CACHE_HOME=tmp_path)


def failed_checks(program):
    diagnosis = program.json("doctor", status=1)
    assert (diagnosis["ok"], diagnosis["device"]) == (False, "cpu")
    return {check["kernel"] for check in diagnosis["checks"] if not check["ok"]}


@pytest.mark.parametrize(
    ("fault", "message", "is_final"),
    [
        ("old-driver", "update NVIDIA's driver", False),
        ("stale-graph", "wrong results: 'whole model, graph replay'", True),
        ("illegal-address", "illegal address", False),
        ("crash", "it crashed", False),
        ("hang", "did not finish", True),
    ],
)
def test_a_fault_means_the_cpu_unless_cuda_is_asked_for(
    unchecked, kbit, tiny, fault, message, is_final
):
    faulty = unchecked.with_variables(KBIT_EMULATED_FAULT=fault)
    result = faulty("run", tiny, *ANSWER)
    assert result.stdout == kbit("run", tiny, *ANSWER).stdout
    assert message in result.stderr.partition("warning: using the CPU, since ")[2]

    # A final verdict outlasts the fault. After any other, the card gets another chance.
    refusing = unchecked if is_final else faulty
    assert message in refusing.error("run", tiny, *ANSWER, "--device", "cuda")
    if fault == "illegal-address":
        assert unchecked.json("run", tiny, *ANSWER)["model"]["device"] == "cuda:0"


def test_only_the_whole_model_shows_a_stale_graph(unchecked):
    failed = failed_checks(unchecked.with_variables(KBIT_EMULATED_FAULT="stale-graph"))
    assert {"whole model, graph replay", "whole model, batch"} <= failed
    assert all(name.startswith("whole model") for name in failed)


def test_a_wrong_kernel_fails_every_stage_until_doctor_checks_again(unchecked, tiny):
    failed = failed_checks(unchecked.with_variables(KBIT_EMULATED_MISSING_BARRIER="TensorCoreGemv"))
    assert {f"whole model, {stage}" for stage in STAGES} < failed
    assert "wrong results" in unchecked.error("run", tiny, *ANSWER, "--device", "cuda")
    assert unchecked.json("doctor")["device"] == "cuda:0"
    assert "checking" not in unchecked("run", tiny, *ANSWER, "--device", "cuda").stderr


def test_doctor_fails_if_the_check_crashes(unchecked):
    assert (
        "crashed"
        in unchecked.with_variables(KBIT_EMULATED_FAULT="crash")("doctor", status=1).stderr
    )


def test_one_faulty_card_takes_all_ranks_to_the_cpu(emulated, unchecked, kbit, tiny, tmp_path):
    # The first card has passed.
    shutil.copytree(emulated.environment["XDG_CACHE_HOME"], tmp_path, dirs_exist_ok=True)
    faulty = unchecked.with_variables(
        KBIT_EMULATED_FAULT="stale-graph", KBIT_EMULATED_FAULTY_CARD=1
    )
    run = ["run", tiny, *ANSWER, "-tp", 2]
    result = faulty(*run)
    assert result.stdout == kbit(*run).stdout
    assert "cuda:1" in result.stderr.partition("warning: using the CPU, since ")[2]
    assert "cuda:1" in faulty.error(*run, "--device", "cuda")


def test_a_missing_module_leaves_the_cpu_with_a_warning(gpu, tiny, tmp_path):
    lacking = gpu.with_variables(KBIT_MODULES=tmp_path)
    assert "using the CPU" in lacking("run", tiny, *ANSWER).stderr
    assert "nvcc" in lacking.error("run", tiny, "Hi", "--device", "cuda")


def test_a_gpu_that_is_not_there_is_named(gpu, tiny):
    assert "the last GPU is cuda:" in gpu.error("run", tiny, "Hi", "--device", "cuda:99")
