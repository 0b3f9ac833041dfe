"""llama.cpp runs what `kbit export` writes, as kbit runs the model."""

import json
import shutil

import gguf
import numpy as np
import pytest

from support import families, oracle, tiny_configs, vocabularies
from support import llama_cpp_peer as llama_cpp
from support.adapters import ALL_LINEAR, ENDS, make_adapter
from support.checkpoints import edit_json
from support.oracle import EXACT
from support.program import SHARED_DATA

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]

#: As a fraction of the logits' range. llama.cpp rounds activations and its cache to 16 bits too.
HALF_TOLERANCE = 5e-3


@pytest.fixture
def error_of(evaluate):
    """How far llama.cpp's logits are from those that kbit gets for `model`."""

    def measure(path, *model, **options):
        ours = evaluate(*model, *EXACT, context=150)
        theirs = llama_cpp.logits(llama_cpp.load(path, **options), ours["input_ids"][0])
        errors = np.abs(theirs - ours["logits"][0]).max(axis=1) / np.ptp(ours["logits"])
        # Rounding can tip a token to another expert.
        has_experts = any("_exps" in tensor.name for tensor in gguf.GGUFReader(path).tensors)
        return np.quantile(errors, 0.9 if has_experts else 1)

    return measure


@pytest.mark.parametrize("name", tiny_configs.EXPORTABLE)
def test_every_family(kbit, exportable, export, train, error_of, figure, name):
    folder = exportable(name)
    adapter = train(folder)
    error = error_of(export(adapter, "--type", "f16"), adapter)
    figure(f"{name}: llama.cpp's f16 logits are within {error:.1e} of the range")
    assert error < HALF_TOLERANCE
    # In float32 throughout, what is left is far less, which shows that the rest is rounding.
    exact = error_of(export(adapter, "--type", "f32"), adapter, type_k=0, type_v=0)
    figure(f"{name}: and its f32 logits within {exact:.1e}")
    assert exact < HALF_TOLERANCE / 4

    base = export(folder, "--quant", "nf4", "--type", "f16")
    assert error_of(base, adapter) > 5 * HALF_TOLERANCE
    if targets := tiny_configs.GGUF_LORA_TARGETS.get(name):
        refusal = kbit.error("export", adapter, "--adapter-only", "-o", base.with_stem("x"))
        assert "cannot apply a LoRA" in refusal
        adapter = train(folder, "--lora-target-modules", *targets, output="narrow")
    alone = export(adapter, "--adapter-only")
    assert error_of(base, adapter, lora_path=str(alone)) < HALF_TOLERANCE


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss", "granite-hybrid"])
def test_adapters_on_stacked_experts(exportable, export, train, error_of, name):
    folder = exportable(name)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapter = train(folder, "--lora-target-parameters", *stacks, "--lora-dropout", 0)
    assert error_of(export(adapter, "--type", "f16"), adapter) < HALF_TOLERANCE
    base = export(folder, "--quant", "nf4", "--type", "f16")
    alone = export(adapter, "--adapter-only")
    assert any("_exps" in tensor.name for tensor in gguf.GGUFReader(alone).tensors)
    assert error_of(base, adapter, lora_path=str(alone)) < HALF_TOLERANCE


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "gpt-oss", "deepseek-v3"])
def test_calibration_follows_rearranged_weights(exportable, export, evaluate, prose, figure, name):
    folder = exportable(name)
    ours = evaluate(folder, "--quant", "none", *EXACT, context=150)

    def error(*options):
        model = llama_cpp.load(export(folder, "--type", "q4_0", *options))
        errors = llama_cpp.logits(model, ours["input_ids"][0]) - ours["logits"][0]
        # The median leaves out the tokens that rounding tips to another expert.
        return np.median(errors.std(axis=1))

    plain, calibrated = error(), error("--calibration-data", prose, "--calibration-tokens", 2048)
    figure(f"{name}: calibration leaves {calibrated / plain:.2f} of q4_0's error")
    assert calibrated < 0.9 * plain


def test_adapters_on_the_embedding_and_the_head(llama, export, error_of, tmp_path):
    make_adapter(oracle.load(llama), tmp_path / "ends", **ENDS)
    alone = export(tmp_path / "ends", "--adapter-only")
    model = [tmp_path / "ends", "--quant", "none"]
    assert error_of(export(llama, "--type", "f16"), *model, lora_path=str(alone)) < HALF_TOLERANCE


def test_an_adapter_that_parts_a_tied_pair_and_adds_biases(export, error_of, tmp_path):
    folder = oracle.save_llama(tmp_path / "model", tie_word_embeddings=True)
    settings = {"modules_to_save": ["embed_tokens"], "lora_bias": True}
    make_adapter(oracle.load(folder), tmp_path / "adapter", **ALL_LINEAR, **settings)
    path = export(tmp_path / "adapter", "--type", "f16")
    assert error_of(path, tmp_path / "adapter", "--quant", "none") < HALF_TOLERANCE


def assert_same_types(export, model, kinds):
    half = export(model, "--type", "f16")
    for kind in kinds:
        files = [export(model, "--type", kind), llama_cpp.quantize(half, half.with_stem("x"), kind)]
        ours, theirs = ({t.name: t.tensor_type for t in gguf.GGUFReader(f).tensors} for f in files)
        assert ours == theirs


@pytest.mark.parametrize("name", ["llama", "phi3", "mixtral"])
def test_tensors_get_the_types_that_llama_cpp_gives_them(export, tmp_path, name):
    sizes = {"hidden_size": 256, "num_hidden_layers": 9, "tie_word_embeddings": name == "phi3"}
    sizes |= {"intermediate_size": {"llama": 96, "phi3": 256, "mixtral": 40}[name]}
    model = families.save_native(tmp_path / "model", name, **sizes)
    assert_same_types(export, model, ["q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"])


@pytest.mark.parametrize("name", tiny_configs.RECENT)
def test_newer_tensors_get_those_types_too(exportable, export, name):
    assert_same_types(export, exportable(name), ["q8_0", "q4_k_m"])


def with_tokenizer(tmp_path, write):
    """A small model with room for any tokenizer, which `write` puts in its folder."""
    sizes = {"vocab_size": 126000, "hidden_size": 32, "intermediate_size": 32, "eos_token_id": None}
    folder = oracle.save_llama(tmp_path / "model", **sizes, num_hidden_layers=1)
    for file in [*folder.glob("tokenizer*"), folder / "generation_config.json"]:
        file.unlink()
    write(folder)
    return folder


CHATS = [
    [{"role": "user", "content": "Why do people study philosophy?  Give 1234 reasons.\n"}],
    [
        {"role": "user", "content": "你好"},
        {"role": "assistant", "content": "Hello, I'm here."},
        {"role": "user", "content": "naïve 👩‍👩‍👧"},
    ],
]


@pytest.fixture
def assert_same_tokens(kbit, wikitext, tmp_path):
    def check(folder, has_chat):
        notes = kbit("export", folder, "-o", tmp_path / "x.gguf").stderr
        assert "other tokens" not in notes
        model = llama_cpp.load(tmp_path / "x.gguf", vocab_only=True)
        text = wikitext.read_text().lstrip()
        (tmp_path / "text").write_text(text)
        ours = kbit.json("tokenize", folder, "--text", tmp_path / "text", "--no-special-tokens")
        space = " " if "will not put a space" in notes else ""
        assert llama_cpp.tokenize(model, space + text) == ours["ids"]
        for messages in CHATS if has_chat else []:
            (tmp_path / "chat.json").write_text(json.dumps({"messages": messages}))
            ours = kbit.json("tokenize", folder, "--messages", tmp_path / "chat.json")["ids"]
            assert llama_cpp.tokenize(model, llama_cpp.render(model, messages)) == ours

    return check


def test_smollm2s_tokens(assert_same_tokens, smollm2):
    assert_same_tokens(smollm2, True)


@pytest.mark.parametrize(
    "name", ["llama-2", "tinyllama-chat", "phi-3-mini", "phi-2", "chatglm3", "baichuan2"]
)
def test_real_tokenizers(assert_same_tokens, tmp_path, name):
    def write(folder):
        for file in vocabularies.shared_tokenizer(name).iterdir():
            shutil.copyfile(file, folder / file.name)
        if name == "tinyllama-chat":
            shutil.copy(SHARED_DATA / "tokenizers/llama-2/tokenizer.model", folder)

    assert_same_tokens(with_tokenizer(tmp_path, write), name not in ("llama-2", "phi-2"))


@pytest.mark.parametrize("name", [*vocabularies.PIPELINES, "glm-4"])
def test_other_families_pipelines(assert_same_tokens, tmp_path, name):
    def write(folder):
        if name == "glm-4":
            vocabularies.write_tiktoken(folder)
            return vocabularies.write_settings(folder, tokenizer_class="ChatGLM4Tokenizer")
        vocabularies.PIPELINES[name]().save(str(folder / "tokenizer.json"))
        mark = "<s>" if name in ("gemma", "mistral") else "<|endoftext|>"
        turns = "{% for m in messages %}{{ bos_token + m.role + '\\n' + m.content }}{% endfor %}"
        vocabularies.write_settings(folder, bos_token=mark, eos_token=mark)
        return edit_json(folder / "tokenizer_config.json", chat_template=turns)

    assert_same_tokens(with_tokenizer(tmp_path, write), True)


def test_gemma4s_tokens(assert_same_tokens, tmp_path):
    kind, settings = tiny_configs.RUNNABLE["gemma4-unified"]
    folder = families.save_native(tmp_path / "model", kind, **settings | {"vocab_size": 2100})
    vocabularies.gemma4().save(str(folder / "tokenizer.json"))
    turns = "{% for m in messages %}{{ bos_token + m.role + '\\n' + m.content }}{% endfor %}"
    vocabularies.write_settings(folder, bos_token="<s>", eos_token="<s>", chat_template=turns)
    assert_same_tokens(folder, True)


@pytest.mark.parametrize("kind", ["q4_k_m", "q8_0"])
def test_perplexity_beside_llama_cpps_quantizer(kbit, smollm2, wikitext, export, figure, kind):
    ids = kbit.json("tokenize", smollm2, "--text", wikitext, "--no-special-tokens")["ids"]
    windows = np.reshape(ids[: 24 * 512], (24, 512))
    exact = export(smollm2, "--type", "bf16")
    theirs = llama_cpp.perplexity(llama_cpp.quantize(exact, exact.with_stem("x"), kind), windows)
    ours = llama_cpp.perplexity(export(smollm2, "--type", kind), windows)
    figure(f"{kind}: perplexity {ours:.3f}, and {theirs:.3f} from llama.cpp's quantizer")
    assert ours <= 1.01 * theirs
