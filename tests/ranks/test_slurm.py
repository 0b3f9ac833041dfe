"""Slurm's ways of starting kbit: by their variables alone, and under a real Slurm."""

import json
import shlex

import pytest

from support.program import PROGRAM
from support.slurm import running_slurm

EMULATED = PROGRAM.parents[1] / "tests/emulated"


@pytest.fixture
def run(tiny):
    sampled = "--raw --max-tokens 4 --temperature 0.8 --seed 1 --compute-dtype float32 --json"
    return ["run", str(tiny), "Hi", *sampled.split()]


@pytest.fixture
def check(kbit, run):
    def check_answer(text):
        answer = json.loads(text)
        assert answer["model"]["tensor_parallel_size"] == 2
        assert answer["ids"] == json.loads(kbit(*run).stdout)["ids"]

    return check_answer


def test_a_task_of_another_number_of_tasks_starts_its_own_ranks(kbit, run, check):
    task = kbit.with_variables(
        SLURM_JOBID=1,
        SLURM_JOB_ID=1,
        SLURM_STEP_ID=0,
        SLURM_NODELIST="first,second",
        SLURM_STEP_NUM_TASKS=8,
        SLURM_PROCID=0,
        SLURM_TASK_PID=1,
        PMI_SIZE=8,
    )
    result = task(*run, "-tp", 2)
    check(result.stdout)
    assert "Slurm's 8 tasks" in result.stderr
    assert "the launcher started 8" in task.with_variables(MPI_LOCALNRANKS=8).error(*run, "-tp", 2)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with running_slurm(tmp_path_factory.mktemp("slurm")) as started:
        yield started


@pytest.fixture
def srun(node, kbit):
    return lambda *words, **options: node(kbit.environment, "srun", *words, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "-n 2 --mpi=pmix",
        # `timeout` stays as the parent of kbit, in a process group of its own.
        "-n 2 --mpi=pmix timeout 600",
        # A single task starts its own ranks.
        "-n 1 --mpi=pmix",
        "-n 1 --mpi=none",
    ],
)
def test_srun_starts_kbit(srun, run, check, start):
    result = srun("--input=none", *start.split(), PROGRAM, *run, "-tp", 2)
    assert result.returncode == 0, result.stderr
    check(result.stdout)


@pytest.mark.slow
def test_the_scripts_of_three_tasks_are_independent_jobs(srun, run, check):
    result = srun("-n", 3, "--mpi=pmix", "timeout", 600, PROGRAM, *run, "-tp", 2)
    assert result.stderr.count("Slurm's 3 tasks") == 3
    answers = result.stdout.splitlines()
    assert len(answers) == 3, result.stderr
    for answer in answers:
        check(answer)


@pytest.mark.slow
def test_a_wrong_number_of_tasks_is_refused(srun, run):
    result = srun("-n", 3, "--mpi=pmix", PROGRAM, *run, "-tp", 2)
    assert result.returncode == 1
    assert "the launcher started 3" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "prefix"),
    [
        ("-n 8 --mpi=none", ""),
        ("-n 8 --mpi=pmi2", ""),
        ("-n 8 --mpi=pmix", ""),
        ("-n 2 --mpi=pmix", ""),
        ("-n 2 --mpi=none", "srun --overlap -n 2 --mpi=pmix timeout 600"),
    ],
)
def test_an_interactive_shell(node, kbit, run, check, tmp_path, options, prefix):
    out, log = tmp_path / "out", tmp_path / "log"
    typed = (
        f"{prefix} {shlex.join([str(PROGRAM), *run])} -tp 2 < /dev/null > {out} 2> {log}; exit\n"
    )
    # `script` gives srun the terminal that --pty needs.
    terminal = ["script", "--quiet", "--command", f"srun {options} --pty bash --norc", "/dev/null"]
    node(kbit.environment | {"HISTFILE": "/dev/null"}, *terminal, typed=typed)
    assert "Slurm" not in log.read_text()
    assert out.read_text(), log.read_text()
    check(out.read_text())


@pytest.fixture(scope="module")
def gpu_checks(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.slow
def test_each_task_has_one_gpu(node, kbit, run, check, gpu_checks):
    emulated = kbit.with_variables(KBIT_MODULES=EMULATED, XDG_CACHE_HOME=gpu_checks)
    # The emulated driver has a variable of its own for the GPU that Slurm has given the task.
    task = ["sh", "-c", 'KBIT_EMULATED_ONLY_CARD=${CUDA_VISIBLE_DEVICES:?} exec "$0" "$@"']
    srun = ["srun", "-n", 2, "--mpi=pmix", "--gpus-per-task=1", *task]
    result = node(emulated.environment, *srun, PROGRAM, *run, "-tp", 2, "--device", "cuda")
    assert result.returncode == 0, result.stderr
    check(result.stdout)
