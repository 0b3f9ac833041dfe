"""GGUF files as models and adapters. test_gguf_sources.py has those that llama.cpp wrote."""

import itertools
import zlib

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from support import oracle, tiny_configs
from support.adapters import ALL_LINEAR, ENDS, load_in_peft, make_adapter
from support.checkpoints import read_json
from support.gguf_file import File, metadata, rewrite, stored_tensors
from support.oracle import EXACT, TOLERANCE
from support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

AS_STORED = ["--quant", "none"]
#: Between them, these have every way of rearranging a tensor.
QUICK = ["llama3", "phi4-mini", "gpt2", "gpt-oss", "qwen3.5-moe", "qwen3-next", "deepseek-v3"]


def each(names, quick=QUICK):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@pytest.fixture
def gap(evaluate):
    """The largest difference between two models' logits, as a fraction of their range."""

    def measure(first, second, context=100):
        a, b = (evaluate(*model, *EXACT, context=context) for model in (first, second))
        assert np.array_equal(a["input_ids"], b["input_ids"])
        return np.abs(a["logits"] - b["logits"]).max() / np.ptp(a["logits"])

    return measure


@pytest.fixture
def copy(tmp_path):
    """`rewrite`, into a new file."""
    numbers = itertools.count()
    return lambda path, *args, **extra: rewrite(
        path, tmp_path / f"copy-{next(numbers)}.gguf", *args, **extra
    )


@pytest.fixture(scope="module")
def llama_file(kbit, llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "llama.gguf"
    kbit("export", llama, "-o", path, "--type", "q4_0")
    return path


def mixed_types(name, values):
    """A type for each matrix that depends on its name, so the parts of a module differ."""
    kinds = [Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.MXFP4]
    if values.ndim < 2 or values.shape[-1] % 32 or "norm" in name or name.endswith(".bias"):
        return Type.F32
    return kinds[zlib.crc32(name.encode()) % len(kinds)]


@pytest.mark.parametrize("name", each(tiny_configs.EXPORTABLE))
def test_round_trip(exportable, export, gap, copy, name):
    folder = exportable(name)
    path = export(folder, "--type", "f32", "--max-model-len", 512)
    assert gap([folder, *AS_STORED], [path, *AS_STORED]) < TOLERANCE
    quantized = copy(path, mixed_types)
    assert gap([copy(quantized), *AS_STORED], [quantized]) < TOLERANCE


@pytest.mark.parametrize("name", each(tiny_configs.RUNNABLE, ["gemma3", "granite-hybrid"]))
def test_transformers_loads_a_merge(kbit, exportable, export, error_against, tmp_path, name):
    path = export(exportable(name), "--type", "q8_0", "--max-model-len", 512)
    kbit("merge", path, "-o", tmp_path / "merged", "--output-dtype", "float32")
    if name == "muse-glimmer":
        # transformers has this model only with a vision tower, which a GGUF file lacks.
        assert "vision_config" not in read_json(tmp_path / "merged/config.json")
        return
    assert error_against(oracle.load(tmp_path / "merged"), path, *EXACT) < TOLERANCE


def test_llama3s_scaling_is_recognized_and_any_other_is_exact(
    kbit, exportable, export, copy, error_against, tmp_path
):
    def merged(path, name):
        kbit("merge", path, "-o", tmp_path / name)
        return read_json(tmp_path / name / "config.json")["rope_parameters"]

    folder = exportable("llama3")
    path = export(folder, "--type", "f32")
    assert merged(path, "known") == read_json(folder / "config.json")["rope_parameters"]
    divisors = np.linspace(1, 5, 16, dtype=np.float32)
    other = copy(path, **{"rope_freqs.weight": divisors})
    assert np.array_equal(np.float32(merged(other, "other")["short_factor"]), divisors)
    assert error_against(oracle.load(tmp_path / "other"), other, *AS_STORED, *EXACT) < TOLERANCE


def test_fused_and_unsplit_tensors(exportable, export, copy, gap):
    def joined(path, layers, name, parts, join):
        values = File(path).values
        whole = {
            f"blk.{layer}.{name}.weight": join([values[f"blk.{layer}.{p}.weight"] for p in parts])
            for layer in layers
        }
        return copy(path, lambda n, _: None if n.split(".")[-2] in parts else Type.F32, **whole)

    def by_head(parts):
        return np.concatenate([parts[0].swapaxes(1, 2), parts[1]], axis=1).reshape(-1, 64)

    def rows(parts):
        return np.concatenate(parts, axis=-2)

    path = export(exportable("mixtral"), "--type", "f32")
    fused = joined(path, [0, 1], "attn_qkv", ["attn_q", "attn_k", "attn_v"], rows)
    assert gap([path, *AS_STORED], [fused, *AS_STORED]) == 0
    path = export(exportable("qwen3.5"), "--type", "f32")
    fused = joined(path, [0], "attn_qkv_gate", ["attn_qkv", "attn_gate"], rows)
    other = joined(path, [0], "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], rows)
    assert gap([fused, *AS_STORED], [other, *AS_STORED]) == 0
    path = export(exportable("deepseek-v3"), "--type", "f32")
    fused = joined(path, [1], "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], rows)
    unsplit = joined(path, [0, 1], "attn_kv_b", ["attn_k_b", "attn_v_b"], by_head)
    assert gap([fused, *AS_STORED], [unsplit, *AS_STORED]) == 0


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"keys": {"general.architecture": "falcon"}}, "'falcon'"),
        ({"keys": {"llama.attention.clamp_kqv": 8.0}}, "llama.attention.clamp_kqv"),
        ({"keys": {"llama.attention.causal": False}}, "llama.attention.causal"),
        ({"keys": {"llama.rope.dimension_count": 16}}, "llama.rope.dimension_count"),
        ({"keys": {"llama.rope.scaling.type": "dynamic"}}, "'dynamic'"),
        ({"keys": {"llama.embedding_length": None}}, "llama.embedding_length"),
        ({"keys": {"llama.block_count": 1}}, "blk.1."),
        ({"keys": {"llama.block_count": 2**30}}, "llama.block_count"),
        ({"keys": {"llama.attention.head_count": 0}}, "llama.attention.head_count"),
        ({"keys": {"llama.feed_forward_length": 64}}, "blk.0.ffn_gate.weight"),
        ({"change": lambda name, _: None if "1.attn_k.w" in name else Type.F32}, "1.attn_k.weight"),
        ({"blk.0.attn_q.scale": np.ones(1, np.float32)}, "blk.0.attn_q.scale"),
        ({"rope_freqs.weight": np.zeros(16, np.float32)}, "rope_freqs.weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_kbit_lacks_is_named(kbit, llama_file, copy, changes, words):
    assert words in kbit.error("inspect", copy(llama_file, **changes))


def test_keys_that_change_nothing_are_ignored(kbit, llama_file, copy):
    idle = {"use_parallel_residual": True, "vision.block_count": 27, "mm.tokens_per_image": 256}
    kbit("inspect", copy(llama_file, keys={f"llama.{key}": value for key, value in idle.items()}))


def test_huge_sizes_are_refused_before_anything_is_laid_out(kbit, llama_file, copy):
    sizes = [f"attention.{key}" for key in ["head_count", "key_length", "value_length"]]
    keys = {f"llama.{key}": 4096 for key in [*sizes, "rope.dimension_count"]}
    assert "far too small" in kbit.error("inspect", copy(llama_file, keys=keys))


def test_learned_positions_cannot_be_cut(kbit, base, tmp_path):
    output = ["-o", tmp_path / "x.gguf", "--max-model-len", 128]
    assert "learned positions" in kbit.error("export", base("gpt2"), *output)


def test_two_ranks(exportable, export, copy, gap):
    path = copy(export(exportable("qwen3.5-moe"), "--type", "f32"), mixed_types)
    assert gap([path], [path, "-tp", 2]) < TOLERANCE


@pytest.mark.parametrize("name", each(tiny_configs.EXPORTABLE, ["qwen3.5", "baichuan-7b"]))
def test_a_gguf_lora_applies_to_either_base(exportable, export, train, gap, name):
    folder = exportable(name)
    targets = tiny_configs.GGUF_LORA_TARGETS.get(name, ["all-linear"])
    adapter = train(folder, *AS_STORED, "--lora-target-modules", *targets)
    lora = ["--adapter", export(adapter, "--adapter-only", "--type", "f32"), *AS_STORED]
    assert gap([adapter], [folder, *lora]) < TOLERANCE
    path = export(folder, "--type", "f32", "--max-model-len", 512)
    assert gap([adapter], [path, *lora]) < TOLERANCE


@pytest.mark.parametrize("name", each(["gpt-oss", "mixtral", "granite-hybrid"], ["gpt-oss"]))
def test_a_gguf_lora_on_stacked_experts(exportable, export, train, gap, name):
    folder = exportable(name)
    stacks = ["--lora-target-parameters", "experts.gate_up_proj", "experts.down_proj"]
    adapter = train(folder, *AS_STORED, *stacks, "--lora-dropout", 0)
    lora = export(adapter, "--adapter-only", "--type", "f32")
    assert gap([adapter], [export(folder, "--type", "f32"), "--adapter", lora, *AS_STORED]) < 1e-4


def test_separate_updates_of_a_fused_module_and_of_the_ends(exportable, export, gap, tmp_path):
    folder = exportable("baichuan-7b")
    # The file has Llama's modules, where Baichuan has one matrix for Q, K and V.
    path = export(folder, "--type", "f32")
    targets = ["q_proj", "v_proj", *ENDS["target_modules"]]
    make_adapter(oracle.load(tmp_path / "model"), tmp_path / "peft", target_modules=targets)
    adapted = [path, "--adapter", tmp_path / "peft", *AS_STORED]
    lora = export(*adapted, "--adapter-only", "--type", "f32")
    assert gap(adapted, [folder, "--adapter", lora, *AS_STORED]) < TOLERANCE


@pytest.mark.parametrize("kind", [[], ["--type", "q8_0"]])
def test_a_fine_tune_is_not_applied_twice(kbit, llama_file, export, train, tmp_path, kind):
    adapter = train(llama_file)
    lora = tmp_path / "lora.gguf"
    hint = kbit("export", adapter, "--adapter-only", "-o", lora).stdout
    assert f"{llama_file.name} --lora" in hint
    merged = export(adapter, *kind)
    kbit("merge", merged, "-o", tmp_path / "folder")
    for model in (merged, tmp_path / "folder"):
        for again in (adapter, lora):
            assert "applied twice" in kbit.error("run", model, "--adapter", again, "Hi")


def test_a_gguf_lora_is_served_trained_further_and_checked(
    kbit, llama_file, exportable, export, train, gap, tmp_path
):
    adapter = train(llama_file)
    lora = export(adapter, "--adapter-only", "--type", "f32")
    assert llama_file.name in lora.with_suffix(".Modelfile").read_text()
    modules = ["--enable-lora", "--lora-modules", f"peft={adapter}", f"gguf={lora}"]
    with serving(kbit, llama_file, *modules) as server:
        plain, peft, gguf = (
            server.complete(model=model, max_tokens=4, logprobs=1)["logprobs"]
            for model in ("m", "peft", "gguf")
        )
    assert gguf == peft != plain
    further = ([train(llama_file, "--adapter", a, output=f"{a.stem}-2")] for a in (adapter, lora))
    assert gap(*further) < TOLERANCE

    assert "--adapter" in kbit.error("inspect", lora)
    assert "no adapter" in kbit.error("inspect", llama_file, "--adapter", llama_file)
    assert "architecture" in kbit.error("inspect", exportable("qwen3"), "--adapter", lora)


def test_peft_loads_an_adapter_that_was_trained_on_a_file(llama, export, train, error_against):
    adapter = train(export(llama, "--type", "bf16"), *AS_STORED)
    assert error_against(load_in_peft(oracle.load(llama), adapter), adapter, *EXACT) < TOLERANCE


@pytest.mark.parametrize("name", each(["llama3", "qwen3.5", "deepseek-v3", "gpt-oss"], ["llama3"]))
def test_an_export_keeps_the_file_and_the_fine_tune(kbit, exportable, export, copy, tmp_path, name):
    folder, tuned = exportable(name), tmp_path / "tuned.gguf"
    path = copy(export(folder, "--type", "f32"), mixed_types, {"general.author": "someone"})
    assert stored_tensors(export(path)) == stored_tensors(path)

    # The update is about a tenth of a step of a 4-bit type.
    settings = ALL_LINEAR | {"lora_alpha": 1, "exclude_modules": ["o_proj"]}
    make_adapter(oracle.load(folder), tmp_path / "peft", **settings)
    model = [path, "--adapter", tmp_path / "peft"]
    assert kbit.json("export", *model, "-o", tuned)["kept"] == pytest.approx(1, abs=0.1)
    keys = metadata(tuned)
    assert len(keys.pop("kbit.merged_adapters")) == 1
    assert keys == metadata(path)
    before, after = stored_tensors(path), stored_tensors(tuned)
    assert {key: kind for key, (kind, _) in after.items()} == {k: v[0] for k, v in before.items()}
    for key in ["token_embd.weight", "blk.1.attn_output.weight"]:
        assert after[key] == before[key]

    # The gguf package's values confirm the report.
    base, exact, written = (
        np.concatenate([values.ravel() for values in File(file).values.values()])
        for file in (export(path, "--type", "f32"), export(*model, "--type", "f32"), tuned)
    )
    update = exact - base
    assert (written - base) @ update / (update @ update) == pytest.approx(1, abs=0.1)


def test_an_export_has_the_tokens_that_the_adapter_added(llama_file, export, train):
    adapter = train(llama_file)
    assert metadata(export(adapter))["general.name"] == metadata(llama_file)["general.name"]
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        (adapter / name).write_text((adapter / name).read_text().replace("<s>", "<|new|>"))
    assert "<|new|>" in metadata(export(adapter))["tokenizer.ggml.tokens"]


def test_a_new_chat_template_replaces_the_one_for_tools(llama_file, export, copy, tmp_path):
    key, source = "tokenizer.chat_template", "{{ messages[0].content }}"
    path = copy(llama_file, keys={key: source, f"{key}.tool_use": source})
    assert f"{key}.tool_use" in metadata(export(path))
    (tmp_path / "new.jinja").write_text(f"Q: {source}")
    assert f"{key}.tool_use" not in metadata(
        export(path, "--chat-template", tmp_path / "new.jinja")
    )


def test_a_large_update_gets_new_scales(kbit, llama, llama_file, tmp_path):
    make_adapter(oracle.load(llama), tmp_path / "peft", **ALL_LINEAR, lora_alpha=400)
    model = [llama_file, "--adapter", tmp_path / "peft"]
    result = kbit.json("export", *model, "-o", tmp_path / "x.gguf")
    assert (result["type"], result["kept"]) == ("q4_0", pytest.approx(1, abs=0.02))
