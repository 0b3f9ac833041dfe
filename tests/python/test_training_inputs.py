"""Dry runs, and the objects of datasets, pandas and PEFT that `kbit.train` takes."""

import dataclasses

import pytest

import kbit
from support.checkpoints import read_json


def test_a_dry_run_is_the_commands(command, tiny, model, rows, rows_file, tmp_path):
    expected = command.json("train", tiny, "--data", rows_file, "--dry-run", "--preview", 1)
    for preview in (
        kbit.train(tiny, rows, dry_run=True, preview=1),
        kbit.train(model, rows, tmp_path / "out", dry_run=True, preview=1),
    ):
        fields = dataclasses.asdict(preview)
        for name in ("rows", "tokens", "trained_tokens", "steps", "lengths", "examples", "dropped"):
            assert fields[name] == expected[name]
        assert preview.fits
    assert not (tmp_path / "out").exists()


def test_splits_and_lists_of_tables(model, rows):
    datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")

    def sizes(data, **options):
        preview = kbit.train(model, data, dry_run=True, **options)
        return preview.rows, preview.held_out_rows

    parts = {"train": rows[:7], "test": rows[7:10], "validation": rows[10:]}
    splits = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in parts.items()})
    assert sizes(splits) == (7, 2)
    assert sizes(splits, dataset_test_split="test") == (7, 3)
    assert sizes(splits, eval_data=rows[-1:]) == (7, 1)
    with pytest.raises(kbit.Error, match="no split 'dev'"):
        sizes(splits, dataset_train_split="dev")
    assert sizes([pandas.DataFrame(rows[:2]), pandas.DataFrame(rows[2:5]), splits["test"]]) == (
        8,
        0,
    )


def test_a_lora_config(model, rows, tmp_path):
    peft = pytest.importorskip("peft")
    settings = {"r": 2, "lora_dropout": 0.25, "use_rslora": True, "rank_pattern": {"v_proj": 4}}
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **settings)
    kbit.train(model, rows, tmp_path / "out", peft_config=config, max_steps=1)
    saved = read_json(tmp_path / "out/adapter_config.json")
    assert saved.items() >= (settings | {"lora_alpha": 8}).items()
    assert sorted(saved["target_modules"]) == ["q_proj", "v_proj"]
    saved.pop("trainable_token_indices", None)
    assert kbit.train(model, rows, peft_config=saved, dry_run=True).rows == len(rows)

    for name, value in {
        "bias": "all",
        "init_lora_weights": "pissa",
        "layers_to_transform": 0,
        "task_type": "SEQ_CLS",
        "target_modules": None,
    }.items():
        refused = peft.LoraConfig(**{"target_modules": ["q_proj"], name: value})
        with pytest.raises(kbit.Error, match=name):
            kbit.train(model, rows, peft_config=refused, dry_run=True)
    with pytest.raises(kbit.Error, match="lora_r="):
        kbit.train(model, rows, peft_config=config, lora_r=4, dry_run=True)
