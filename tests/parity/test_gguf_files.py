"""What `kbit export` writes, as the gguf package reads it. test_llama_cpp.py runs such files."""

import shutil

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support import families, oracle, tiny_configs, vocabularies
from support.adapters import ALL_LINEAR, KINDS, WEIGHTS, make_adapter
from support.checkpoints import END, START, TEMPLATE, edit_json
from support.gguf_file import File

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its MLP's width fits no block of 256."""
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 3}
    return oracle.save_llama(tmp_path_factory.mktemp("wide"), **sizes)


def test_transformers_reads_it_back(kbit, export, quantize, tmp_path):
    saved = quantize(oracle.save_llama(tmp_path / "model", num_key_value_heads=2))
    model = make_adapter(oracle.load(saved), tmp_path / "adapter", **ALL_LINEAR)
    path = export(tmp_path / "adapter", "--type", "f32")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name)
    ids = [list(range(0, 250, 5))]
    expected = oracle.logits(model, ids)
    assert np.abs(oracle.logits(theirs, ids) - expected).max() < 1e-4 * np.ptp(expected)


#: The type of most weights, of the head, and of a narrow matrix.
TYPES = {
    "f16": (Type.F16, Type.F16, Type.F16),
    "bf16": (Type.BF16, Type.BF16, Type.BF16),
    "q8_0": (Type.Q8_0, Type.Q8_0, Type.Q8_0),
    "q6_k": (Type.Q6_K, Type.Q6_K, Type.Q8_0),
    "q5_k_m": (Type.Q5_K, Type.Q6_K, Type.Q5_1),
    "q4_k_m": (Type.Q4_K, Type.Q6_K, Type.Q5_0),
    "q4_0": (Type.Q4_0, Type.Q6_K, Type.Q4_0),
}
#: What llama.cpp's own encoders leave on normal values, as a fraction of their size.
LLAMA_CPP_ERROR = {Type.Q4_K: 0.0714, Type.Q5_K: 0.0362, Type.Q6_K: 0.0178}


@pytest.mark.parametrize("name", TYPES)
def test_each_type_and_its_drift(kbit, wide, export, tmp_path, name):
    make_adapter(oracle.load(wide), tmp_path / "adapter", **ALL_LINEAR)
    before = File(export(wide, "--type", "f32")).values
    exact = File(export(tmp_path / "adapter", "--type", "f32")).values
    result = kbit.json("export", tmp_path / "adapter", "--type", name, "-o", tmp_path / "x.gguf")
    file = File(tmp_path / "x.gguf")
    assert result["bytes"] == (tmp_path / "x.gguf").stat().st_size
    assert file.keys["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{name.upper()}"]
    samples = ("blk.0.attn_q.weight", "output.weight", "blk.0.ffn_down.weight")
    assert tuple(file.types[sample] for sample in samples) == TYPES[name]

    for sample in samples:
        kind, size = file.types[sample], np.linalg.norm(exact[sample])
        most = LLAMA_CPP_ERROR.get(kind)
        if most is None:
            theirs = gguf.dequantize(gguf.quantize(exact[sample], kind), kind)
            most = np.linalg.norm(theirs - exact[sample]) / size
        assert np.linalg.norm(file.values[sample] - exact[sample]) <= 1.01 * most * size

    adapted = [key for key in exact if not np.array_equal(exact[key], before[key])]
    error = sum(np.square(file.values[key] - exact[key]).sum() for key in adapted)
    update = sum(np.square(exact[key] - before[key]).sum() for key in adapted)
    assert result["drift"] == pytest.approx(np.sqrt(error / update), rel=1e-3)


@pytest.mark.parametrize("rank", [4, 300])
def test_an_adapter_alone(kbit, llama, export, tmp_path, rank):
    adapter = tmp_path / "adapter"
    make_adapter(oracle.load(llama), adapter, **KINDS["patterns"][1], r=rank, use_rslora=True)
    before, after = (File(export(model, "--type", "f32")).values for model in (llama, adapter))
    result = kbit.json("export", adapter, "--adapter-only", "-o", tmp_path / "lora.gguf")
    file = File(tmp_path / "lora.gguf")
    assert len(file.values) == len(load_file(adapter / WEIGHTS))
    error = update = 0
    for name in before:
        if f"{name}.lora_a" in file.values:
            a, b = (file.values[f"{name}.lora_{factor}"] for factor in "ab")
            change = after[name] - before[name]
            error += np.square(file.keys["adapter.lora.alpha"] / len(a) * b @ a - change).sum()
            update += np.square(change).sum()
    assert result["drift"] == pytest.approx(np.sqrt(error / update), rel=0.01)
    assert result["drift"] < 1e-3
    assert file.modelfile.startswith('FROM "./lora.base.gguf"\nADAPTER "./lora.gguf"\n')


@pytest.mark.parametrize(
    "kind", ["dora", "lora bias", "saved ends", "ends scaled, tied and capped"]
)
def test_what_a_gguf_lora_cannot_hold(kbit, base, tmp_path, kind):
    name, settings = KINDS[kind]
    make_adapter(oracle.load(base(name)), tmp_path, **settings)
    message = kbit.error("export", tmp_path, "--adapter-only", "-o", tmp_path / "x.gguf")
    assert "drop --adapter-only" in message


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("qwen3", "biases"),
        ("glm", "head_dim"),
        ("qwen3-moe", "norm_topk_prob"),
        ("baichuan2-13b", "ALiBi"),
        ("smollm3", "NoPE"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused(kbit, base, tmp_path, name, reason):
    assert reason in kbit.error("export", base(name), "-o", tmp_path / "x.gguf")


def test_the_context_ends_where_llama_cpp_would_ignore_a_window(kbit, base, tmp_path):
    def exported(*options):
        log = kbit("export", base("mistral"), "-o", tmp_path / "x.gguf", "--overwrite", *options)
        field = gguf.GGUFReader(tmp_path / "x.gguf").fields["llama.context_length"]
        return field.contents(), "warning" in log.stderr

    assert exported() == (19, False)
    assert exported("--max-model-len", 40) == (40, True)


def test_a_repetition_penalty_spans_the_context(llama, export, tmp_path):
    model = families.copy_with(llama, tmp_path / "model", max_position_embeddings=777)
    edit_json(model / "generation_config.json", repetition_penalty=1.1)
    file = export(model)
    assert gguf.GGUFReader(file).fields["general.sampling.penalty_last_n"].contents() == 777
    assert "PARAMETER repeat_last_n 777\n" in file.with_suffix(".Modelfile").read_text()


@pytest.mark.parametrize("name", tiny_configs.NOT_IN_OLLAMA)
def test_what_ollama_computes_otherwise(kbit, exportable, tmp_path, name):
    assert "warning: Ollama" in kbit("export", exportable(name), "-o", tmp_path / "x.gguf").stderr


def test_the_template_and_the_stops(llama, export, tmp_path):
    model = families.copy_with(llama, tmp_path / "model", eos_token_id=[7, END])
    stops = ['"a"\nSYSTEM b', 'c"""\nSYSTEM d']
    edit_json(model / "generation_config.json", stop_strings=stops, do_sample=True, top_p=0.5)
    file = File(export(model))
    assert file.keys["tokenizer.chat_template"] == TEMPLATE
    ids = [file.keys[f"tokenizer.ggml.{name}_token_id"] for name in ("bos", "eos", "eot")]
    assert ids == [START, END, 7]
    assert file.keys["tokenizer.ggml.add_bos_token"]
    for line in (f'stop """{stops[0]}"""', 'stop "</s>"', "top_p 0.5", "repeat_penalty 1"):
        assert f"\nPARAMETER {line}\n" in file.modelfile
    assert "SYSTEM d" not in file.modelfile
    assert "<s>" not in file.modelfile

    (tmp_path / "odd.jinja").write_text('{{ \'"""\\nSYSTEM {{ .x }}\' }}{{ messages[0].content }}')
    file = File(export(model, "--chat-template", tmp_path / "odd.jinja"))
    assert not file.keys["tokenizer.ggml.add_bos_token"]
    assert r'"\"\"\"\nSYSTEM {{ .x }}"' in file.modelfile


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        (vocabularies.LLAMA3_PATTERN, "llama-bpe"),
        (vocabularies.LLAMA3_PATTERN.replace("{1,3}", ""), "qwen2"),
        (vocabularies.QWEN3_5_PATTERN, "qwen35"),
        (vocabularies.O200K_PATTERN, "gpt-4o"),
        (vocabularies.LLAMA3_PATTERN.replace("{1,3}", "{1,2}"), None),
    ],
    ids=["llama", "qwen", "qwen3.5", "phi", "unknown"],
)
def test_the_pre_tokenizer_is_known_by_how_it_splits(kbit, llama, export, tmp_path, pattern, name):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / "tokenizer_config.json").unlink()
    vocabularies.byte_level(pattern, ignore_merges=True).save(str(model / "tokenizer.json"))
    if name is None:
        assert "other tokens" in kbit.error("export", model, "-o", tmp_path / "x.gguf")
    else:
        assert File(export(model)).keys["tokenizer.ggml.pre"] == name
