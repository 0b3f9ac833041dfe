"""Classifiers and reward models in Python."""

import pytest

import kbit

TEXTS = ["yes" * (1 + i % 5) + "!" * i if i % 2 else "no " * (1 + i) for i in range(20)]
ROWS = [{"text": text, "label": "yes" if i % 2 else "no"} for i, text in enumerate(TEXTS)]
SETTINGS = {"max_steps": 12, "learning_rate": 3e-3, "threads": 1}


@pytest.fixture
def trained(tiny, tmp_path):
    return kbit.train(tiny, ROWS, tmp_path / "classifier", method="classify", **SETTINGS).output_dir


def test_a_batch_gets_the_results_of_its_texts_alone(command, trained):
    with kbit.load(trained, max_num_batched_tokens=32) as model:
        assert model.info.labels == ("no", "yes")
        results = model.classify(TEXTS)
        assert results == [model.classify(text) for text in TEXTS]
        assert [result.label for result in results] == [row["label"] for row in ROWS]
        assert model.classify([]) == []
        score = model.evaluate(ROWS)
        assert (score.accuracy, score.f1, score.confusion) == (1, 1, [[10, 0], [0, 10]])
        with pytest.raises(kbit.Error, match="cannot generate"):
            model.generate("yes")
    assert results[0].probabilities == command.json("run", trained, TEXTS[0])["probabilities"]
    assert results[0].score is None


def test_a_loaded_model_trains_the_same_classifier(model, trained, tmp_path):
    folder = tmp_path / "again"
    kbit.train(model, ROWS, folder, method="classify", max_steps=12, learning_rate=3e-3)
    with kbit.load(folder) as again, kbit.load(trained) as first:
        assert again.classify(TEXTS) == first.classify(TEXTS)
    with pytest.raises(kbit.Error, match="load it by itself"):
        model.load_adapter(folder)
    with pytest.raises(kbit.Error, match="no score head"):
        model.classify("yes")


def test_classifiers_with_as_many_labels_share_a_base(tiny, trained, tmp_path):
    rows = [row | {"label": len(row["text"]) > 12} for row in ROWS]
    other = kbit.train(tiny, rows, tmp_path / "other", method="classify", **SETTINGS).output_dir
    with kbit.load(trained) as model, kbit.load(other) as alone:
        name = model.load_adapter(other)
        assert model.classify(TEXTS, adapter=name) == alone.classify(TEXTS)


def test_a_reward_model_scores_chats(tiny, tmp_path):
    def chat(number, answer):
        return [{"role": "user", "content": f"{number}?"}, {"role": "assistant", "content": answer}]

    pairs = [{"chosen": chat(i, "Gladly"), "rejected": chat(i, "No")} for i in range(8)]
    with kbit.load(
        kbit.train(tiny, pairs, tmp_path, method="reward", **SETTINGS).output_dir
    ) as model:
        better, worse = model.classify([chat(9, "Gladly"), chat(9, "No")])
        assert better.score > worse.score
        assert (better.label, better.probabilities) == (None, {})
        assert model.classify(chat(9, "No")) == worse
