"""Every command publishes its output under a lock, whole, and never over an input."""

import itertools
import re
import resource
import shutil
import signal

import pytest

from support.checkpoints import edit_json, read_json
from support.mock_hub import MODEL, put_in_cache
from support.program import PROGRAM, ROOT, interrupt
from support.training import ADAPTER, ROWS, assert_same_run, checkpoint_names

ENDLESS = ["--max-steps", 1_000_000]


def contents(folder):
    """Without the checkpoints of a run that has yet to take the folder over."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if "next-run/" not in name}


def shim():
    name = "tests/libfaulty_renames.so"
    return next(
        path for path in (PROGRAM.parents[1] / name, ROOT / "build" / name) if path.exists()
    )


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def wait_for_a_step(process):
    assert any(b"tokens/s" in line for line in process.stderr)


def limiting_files_to(size):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return limit


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("job", ["quantize", "merge", "export", "train"])
def test_a_kill_at_any_rename_leaves_the_old_or_the_new(
    kbit, tiny, adapter, data, tmp_path, job, can_exchange
):
    out = tmp_path / "out"
    training = ["--data", data, "--lora-target-modules", "q_proj", "--max-steps"]
    first, second = {
        "quantize": ([tiny, "--max-shard-size", "200KB"], [tiny, "--quant", "int8"]),
        "merge": ([tiny], [adapter, "--max-shard-size", "1MB"]),
        "export": ([tiny], [adapter, "--chat-template", tmp_path / "template.jinja"]),
        "train": ([tiny, *training, 2], [tiny, *training, 1, "--lora-r", 2]),
    }[job]
    (tmp_path / "template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    output = ["-o", out / "x.gguf" if job == "export" else out, "--overwrite", "--threads", 1]
    kbit(job, *first, *output)
    (out / "notes").mkdir()
    (out / "notes/mine.txt").write_text("mine")
    pristine = shutil.copytree(out, tmp_path / "pristine")
    old = contents(out)
    kbit(job, *second, *output)
    new = contents(out)
    assert old != new

    faults = {"LD_PRELOAD": shim()} | ({} if can_exchange else {"NO_EXCHANGE": 1})
    for number in itertools.count(1):
        shutil.rmtree(out)
        shutil.copytree(pristine, out)
        doomed = kbit.with_variables(KILL_AT_RENAME=number, **faults)
        with doomed.start(job, *second, *output) as process:
            process.communicate()
        if job == "export":
            for name in old:
                assert (out / name).read_bytes() in (old[name], new[name]), (number, name)
        else:
            if not can_exchange:
                # Opening the folder finishes what was begun.
                kbit("inspect", out)
            assert contents(out) in (old, new), number
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL
    assert number > 2
    assert contents(out) == new
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_shell_can_stay_in_the_folder_that_is_replaced(kbit, tiny, quantize):
    out = quantize(tiny)
    inode = out.stat().st_ino
    with kbit.start("quantize", tiny, "--quant", "fp4", "-o", ".", "--overwrite", cwd=out) as run:
        assert run.wait() == 0
    assert out.stat().st_ino == inode
    assert read_json(out / "config.json")["quantization_config"]["bnb_4bit_quant_type"] == "fp4"


def test_only_the_files_of_the_earlier_result_go(kbit, tiny, quantize):
    out = quantize(tiny, "--max-shard-size", "200KB")
    mine = ["vocab.txt", "tokenization_utils.py", "notes-1-of-2.safetensors", "words.tiktoken"]
    for name in [*mine, "tokenization_old.py", "chat_template.jinja"]:
        (out / name).write_text("text")
    edit_json(
        out / "tokenizer_config.json", auto_map={"AutoTokenizer": ["tokenization_old.T", None]}
    )
    before = names_in(out)
    log = kbit("quantize", tiny, "-o", out, "--overwrite").stderr
    assert names_in(out) == {*mine, *names_in(tiny)}
    assert set(re.search("replaced in .*: (.*)", log)[1].split(", ")) == before - set(mine)


def test_a_users_file_that_is_in_the_way_is_kept(kbit, command, tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("README.md", "generation_config.json"):
        (tmp_path / "out" / name).write_text("mine")
    assert "README.md.old" in kbit(*command("out", "--overwrite")).stderr
    for name in ("README.md", "generation_config.json"):
        assert (tmp_path / f"out/{name}.old").read_text() == "mine"
    kbit("run", tmp_path / "out", "Hi", "--max-tokens", 1)


def test_a_card_is_replaced_unless_it_was_edited(train):
    folder = train("out")
    train("out", "--overwrite", "--seed", 1)
    assert not list(folder.glob("*.old"))
    edited = (folder / "README.md").read_text().replace("A LoRA adapter", "My adapter")
    (folder / "README.md").write_text(edited)
    train("out", "--seed", 1, "--resume-from-checkpoint")
    assert (folder / "README.md.old").read_text() == edited


def test_no_command_writes_over_an_input(kbit, tiny, data, train, tmp_path):
    real = shutil.copytree(tiny, tmp_path / "real")
    view = tmp_path / "view"
    view.mkdir()
    for file in real.iterdir():
        (view / file.name).symlink_to(file)
    put_in_cache(tmp_path / "home", MODEL, tiny)
    (snapshot,) = (tmp_path / "home").glob("**/snapshots/*")
    text = shutil.copy(data, tmp_path / "text.txt")
    trained = train("trained")
    rows = shutil.copy(data, trained / "kbit_data.json")
    before = contents(tmp_path)
    cached = kbit.with_variables(HF_HOME=tmp_path / "home")
    for words in (
        ["quantize", view, "-o", real],
        ["quantize", view, "-o", view],
        ["quantize", MODEL, "-o", snapshot],
        ["merge", MODEL, "-o", snapshot],
        ["eval", view, "--text", text, "--save-logits", real / "model.safetensors"],
        ["eval", tiny, "--text", text, "--save-logits", text],
        ["eval", tiny, "--text", text, "--against", real, "--save-logits", real / "config.json"],
        ["eval", trained, "--text", text, "--save-logits", trained / ADAPTER],
        ["train", tiny, "--data", rows, "-o", trained],
    ):
        assert "is an input" in cached.error(*words, "--overwrite"), words
    assert contents(tmp_path) == before

    words = trained / "vocab.txt"
    words.write_text("one line\nanother\n")
    kbit("train", tiny, "--data", words, "-o", trained, "--overwrite")
    assert words.read_text() == "one line\nanother\n"


def test_a_second_writer_is_refused(kbit, tiny, command, tmp_path):
    with kbit.start(*command("out", *ENDLESS)) as process:
        wait_for_a_step(process)
        for job in ("quantize", "merge"):
            assert "another run" in kbit.error(job, tiny, "-o", tmp_path / "out", "--overwrite")
    assert not list(tmp_path.glob("out/*"))


def test_the_old_adapter_stays_until_its_successor_is_whole(kbit, command, train):
    folder = train("out", "--max-steps", 2)
    before = contents(folder)
    diverging = ["--overwrite", "--max-steps", 9, "--learning-rate", 1e30]
    assert "diverged" in kbit.error(*command("out", *diverging))
    assert contents(folder) == before

    options = ["--lr-scheduler-type", "constant", "--lora-r", 2, "--logging-steps", 1]
    with kbit.start(*command("out", *options, *ENDLESS, "--overwrite")) as process:
        wait_for_a_step(process)
        assert interrupt(process) == 130
    assert contents(folder) == before

    (checkpoint,) = folder.glob("next-run/checkpoint-*")
    options += ["--max-steps", int(checkpoint.name.partition("-")[2]) + 1]
    train("out", *options, "--resume-from-checkpoint")
    whole = train("whole", *options)
    assert_same_run(folder, whole)
    assert checkpoint_names(folder) == sorted([checkpoint.name, *checkpoint_names(whole)])
    assert not (folder / "next-run").exists()


def test_checkpoints_survive_without_hard_links_or_room_for_a_copy(kbit, command, train):
    folder = train("out", "--max-steps", 3)
    options = ["--max-steps", 2, "--save-steps", 1, "--lora-r", 2]
    kbit.with_variables(LD_PRELOAD=shim(), NO_LINKS=1)(*command("out", *options, "--overwrite"))
    whole = train("whole", *options)
    assert checkpoint_names(folder) == checkpoint_names(whole) == ["checkpoint-1", "checkpoint-2"]
    assert (folder / "checkpoint-2" / ADAPTER).read_bytes() == (whole / ADAPTER).read_bytes()
    assert names_in(folder) == names_in(whole)


@pytest.mark.parametrize("is_named", [False, True])
def test_an_interrupt_saves_a_run_that_began_from_an_adapter(kbit, tiny, command, train, is_named):
    first = train("first")
    words = command("out", *ENDLESS, model=tiny if is_named else first)
    with kbit.start(*words, *(["--adapter", first] if is_named else [])) as process:
        wait_for_a_step(process)
        assert interrupt(process, signal.SIGTERM) == 143
    (checkpoint,) = first.with_name("out").glob("checkpoint-*")
    kbit("run", checkpoint, "Hi", "--max-tokens", 1)


def test_the_adapter_comes_before_a_checkpoint_on_a_full_disk(kbit, command, train, tmp_path):
    size = (train("whole", "--max-steps", 2) / ADAPTER).stat().st_size
    # The optimizer's state is twice as large as the adapter.
    with kbit.start(
        *command("out", "--max-steps", 2), preexec_fn=limiting_files_to(size + 9999)
    ) as run:
        assert b"checkpoint-2 was not saved" in run.communicate()[1]
        assert run.returncode == 0
    assert_same_run(tmp_path / "out", tmp_path / "whole")

    with kbit.start(*command("refused"), preexec_fn=limiting_files_to(size // 2)) as run:
        log = run.communicate()[1].decode()
        assert run.returncode == 1
    assert "training has not begun" in log
    assert "step 1/" not in log


def test_a_checkpoint_of_a_later_release_is_left_alone(kbit, command, train):
    options = ["--max-steps", 2, "--save-steps", 1]
    folder = train("out", *options, rows=ROWS)
    edit_json(folder / "checkpoint-2/kbit_checkpoint.json", format_version=2)
    before = contents(folder)
    for named in ([], [folder / "checkpoint-1"]):
        message = kbit.error(*command("out", *options, "--resume-from-checkpoint", *named))
        assert "format_version 2" in message
        assert "update kbit" in message
    assert contents(folder) == before
