"""Every form of the same rows trains the same adapter."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import kbit
from support.checkpoints import write_rows

CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"Né {i}?"},
            {"role": "assistant", "content": "a" * i},
        ]
    }
    for i in range(1, 9)
]


def test_rows_in_memory_and_in_files(model, tmp_path):
    table = pa.Table.from_pylist(CHATS)
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    pyarrow.feather.write_feather(table, tmp_path / "rows.arrow")
    (tmp_path / "folder").mkdir()
    pyarrow.parquet.write_table(table, tmp_path / "folder/train-00000.parquet")
    halves = [write_rows(tmp_path / f"{i}.jsonl", CHATS[i : i + 4]) for i in (0, 4)]
    sources = [
        *(CHATS, iter(CHATS), halves, table, table.to_pandas(), pd.DataFrame(CHATS)),
        datasets.Dataset.from_list(CHATS),
        datasets.Dataset.from_list(CHATS).with_format("numpy"),
        *(tmp_path / name for name in ("rows.parquet", "rows.arrow", "folder")),
    ]
    adapters = set()
    for source in sources:
        kbit.train(model, source, tmp_path / "out", overwrite=True)
        adapters.add((tmp_path / "out/adapter_model.safetensors").read_bytes())
    assert len(adapters) == 1


def test_the_command_reads_parquet(python, command, tiny, tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist(CHATS), tmp_path / "rows.parquet")
    expected = command.json("eval", tiny, "--data", write_rows(tmp_path / "rows.jsonl", CHATS))
    result = python("-m", "kbit", "eval", tiny, "--data", tmp_path / "rows.parquet", "--json")
    assert json.loads(result.stdout)["loss"] == expected["loss"]


def test_a_hub_data_set_goes_through_datasets(model, tmp_path, monkeypatch):
    """The library is stood in for, since no hub is at hand."""
    (tmp_path / "datasets.py").write_text(
        "def disable_progress_bars(): pass\n"
        "def load_dataset(name, config):\n"
        "    assert (name, config) == ('acme/chats', 'short')\n"
        f"    return {{'train': {CHATS[:6]}, 'test': {CHATS[6:]}}}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ours = kbit.train(model, "acme/chats", tmp_path / "a", dataset_config="short")
    expected = kbit.train(model, CHATS[:6], tmp_path / "b", eval_data=CHATS[6:])
    assert (ours.loss, ours.eval_loss) == (expected.loss, expected.eval_loss)


def test_failures_of_the_libraries_are_passed_on(model, tmp_path, monkeypatch):
    with pytest.raises(kbit.Error, match=r"acme/none.*(?i:offline)"):
        model.evaluate("acme/none")
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(kbit.Error, match=r"cut\.parquet.*(?i:magic)"):
        model.evaluate(tmp_path / "cut.parquet")
    (tmp_path / "pyarrow.py").write_text("raise ImportError('No module named pyarrow')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(kbit.Error, match=r"pip install 'kbit\[data\]'"):
        model.evaluate(tmp_path / "cut.parquet")


def test_held_out_rows_are_saved_and_found_again(model, tmp_path):
    options = {"eval_fraction": 0.4, "data_seed": 3, "save_held_out": tmp_path / "held.jsonl"}
    result = kbit.train(model, CHATS, tmp_path / "out", **options)
    saved = [json.loads(line) for line in (tmp_path / "held.jsonl").read_text().splitlines()]
    assert all(row in CHATS for row in saved)
    assert len(result.history[0]["samples"]) == min(2, len(saved))
    tuned = kbit.load(tmp_path / "out")
    found = tuned.evaluate(CHATS, held_out=True)
    assert (found.rows, found.loss) == (len(saved), tuned.evaluate(saved).loss)


def test_a_max_length_of_none_cuts_nothing(model):
    rows = [{"prompt": "x" * 2040, "completion": "y" * 19}]
    assert model.evaluate(rows, max_length=None).tokens == 20 > model.evaluate(rows).tokens


def test_a_list_of_data_sets_takes_paths_and_rows_in_memory(model, tmp_path):
    rows = [{"x": "Né 1?", "y": "a"}]
    entries = [
        {"path": rows, "prompt_template": "{{ x }}", "completion_field": "y"},
        write_rows(tmp_path / "rest.jsonl", CHATS[1:]),
    ]
    assert model.evaluate(None, datasets=entries).loss == model.evaluate(CHATS).loss
    entries[0]["weight"] = 9
    assert kbit.train(model, None, tmp_path / "out", datasets=entries).steps == 2
    with pytest.raises(kbit.KeywordError, match="did you mean split"):
        model.evaluate(None, datasets=[{"path": rows, "splits": "train"}])
