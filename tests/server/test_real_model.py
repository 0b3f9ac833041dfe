"""SmolLM2-135M-Instruct behind the tools that people point at a server."""

import json
import subprocess
import sys

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.checkpoints import write_rows
from support.program import SHARED_DATA
from support.serving import serving

pytestmark = pytest.mark.slow

FACTS = [
    ("The capital of France is", [" Paris", " a banana", " Tokyo"]),
    ("Water freezes at zero degrees", [" Celsius", " of freedom", " 🙂"]),
    ("One, two, three,", [" four, five", " blue", " nine"]),
]
TASKS = {
    "choices": {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": 0},
    "greedy": {"output_type": "loglikelihood", "doc_to_target": "{{options[0]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{options[0]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 12, "do_sample": False},
    },
}


def harness(folder, model, arguments, tasks=TASKS, options=()):
    """lm-evaluation-harness's raw responses, by task."""
    output = folder / model
    command = [sys.executable, "-m", "lm_eval", "--model", model, "--model_args", arguments]
    command += ["--tasks", ",".join(tasks), "--include_path", folder, "--output_path", output]
    subprocess.run([*command, "--log_samples", *options], check=True)
    rows = {
        task: next(output.rglob(f"samples_{task}_*")).read_text().splitlines() for task in tasks
    }
    return {
        task: [r for row in rows[task] for r in json.loads(row)["filtered_resps"]] for task in tasks
    }


def test_lm_evaluation_harness_scores_as_with_transformers(
    kbit, smollm2, tmp_path, monkeypatch, figure
):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": t, "options": o} for t, o in FACTS])
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}}
    shared |= {"test_split": "test", "doc_to_text": "text", "target_delimiter": ""}
    for task, settings in TASKS.items():
        (tmp_path / f"{task}.yaml").write_text(json.dumps({"task": task} | shared | settings))

    expected = harness(
        tmp_path, "hf", f"pretrained={smollm2},dtype=float32", options=["--device", "cpu"]
    )
    with serving(kbit, smollm2, "--quant", "none", "--compute-dtype", "float32") as server:
        url = f"model=m,num_concurrent=2,base_url={server.url}/v1"
        ours = harness(
            tmp_path,
            "local-completions",
            f"{url}/completions,tokenizer={smollm2}",
            options=["--batch_size", "4"],
        )
        chat = harness(
            tmp_path,
            "local-chat-completions",
            f"{url}/chat/completions",
            ["writing"],
            ["--apply_chat_template"],
        )
        for (text, _), answer in zip(FACTS, chat["writing"], strict=True):
            direct = server.chat([{"role": "user", "content": text}], max_tokens=12, stop=".")
            assert answer == direct["message"]["content"]

    assert ours["writing"] == expected["writing"]
    pairs = [
        *zip(
            ours["choices"] + ours["greedy"], expected["choices"] + expected["greedy"], strict=True
        )
    ]
    assert [a[1] for a, _ in pairs] == [b[1] for _, b in pairs]
    errors = [abs(float(a[0]) - float(b[0])) for a, b in pairs]
    errors += [
        abs(float(a) - float(b)) for a, b in zip(ours["rolling"], expected["rolling"], strict=True)
    ]
    figure(f"lm-eval: {len(errors)} log-likelihoods within {max(errors):.1e} of transformers'")
    assert max(errors) < 2e-3


def test_a_fine_tuned_model_calls_tools(kbit, smollm2, tmp_path, figure):
    data = SHARED_DATA / "sft/messages-toolcall.jsonl"
    if not data.exists():
        pytest.skip("the tool-call data is not present")
    # Most rows decline, for invented companies. A short run does not teach the model to tell those
    # from real ones, so with these rows its likeliest answer to every question is to decline.
    rows = map(json.loads, data.read_text().splitlines())
    calls = [row for row in rows if row["messages"][-1].get("tool_calls")]
    adapter = tmp_path / "adapter"
    settings = ["--data", write_rows(tmp_path / "calls.jsonl", calls), "--eval-fraction", 0.2]
    settings += ["--per-device-train-batch-size", 1, "--learning-rate", 5e-4]
    settings += ["--save-held-out", tmp_path / "held_out.jsonl"]
    kbit("train", smollm2, "-o", adapter, "--eval-strategy", "no", *settings)
    rows = [json.loads(line) for line in (tmp_path / "held_out.jsonl").read_text().splitlines()]

    def calls_of(choice):
        return [
            (c.function.name, json.loads(c.function.arguments))
            for c in choice.message.tool_calls or []
        ]

    def tickers_of(calls):
        return [(name, arguments.get("symbol")) for name, arguments in calls]

    made = right = 0
    with serving(kbit, adapter) as server:
        for row in rows:
            request = {"model": "m", "messages": row["messages"][:-1], "tools": row["tools"]}
            request |= {"temperature": 0, "max_tokens": 200}
            whole = server.client.chat.completions.create(**request).choices[0]
            streamed = ChatCompletionStreamState()
            for chunk in server.client.chat.completions.create(**request, stream=True):
                streamed.handle_chunk(chunk)
            assert calls_of(streamed.get_final_completion().choices[0]) == calls_of(whole)
            functions = [call["function"] for call in row["messages"][-1]["tool_calls"]]
            wanted = [
                (f["name"], a if isinstance(a := f["arguments"], dict) else json.loads(a))
                for f in functions
            ]
            made += whole.finish_reason == "tool_calls"
            right += tickers_of(calls_of(whole)) == tickers_of(wanted)
    figure(f"calls on {len(rows)} held-out rows: {made} made, {right} right in tool and ticker")
    assert made >= 0.8 * len(rows)
    assert right > 0
