"""The GGUF files of the newer families, without llama.cpp. test_llama_cpp.py runs such files."""

import json
import shutil

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from safetensors.torch import load_file, save_file

from support import families, tiny_configs, vocabularies
from support.checkpoints import edit_json, read_json
from support.gguf_file import File
from support.program import SHARED_DATA


@pytest.fixture
def exported(exportable, export):
    """Gives a family's float32 file, and a reader of its checkpoint's tensors by their endings."""

    def run(name):
        folder = exportable(name)
        tensors = load_file(folder / "model.safetensors")

        def stored(ending):
            (tensor,) = (tensor for key, tensor in tensors.items() if key.endswith(ending))
            return tensor.float().numpy()

        return File(export(folder, "--type", "f32")), stored

    return run


def assert_tensors(file, layer, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(
            file.values[f"blk.{layer}.{name}"], values, 1e-6, err_msg=name, strict=True
        )


def test_qwen3_5_tiles_its_value_heads(exported):
    def tiled(values):
        return values.reshape(2, 3, -1).swapaxes(0, 1).reshape(values.shape)

    file, stored = exported("qwen3.5")
    qkv, conv = stored("in_proj_qkv.weight"), stored("conv1d.weight")[:, 0]
    expected = {
        "attn_norm.weight": 1 + stored("0.input_layernorm.weight"),
        "attn_qkv.weight": np.concatenate([qkv[:128], tiled(qkv[128:])]),
        "attn_gate.weight": tiled(stored("in_proj_z.weight")),
        "ssm_alpha.weight": tiled(stored("in_proj_a.weight")),
        "ssm_beta.weight": tiled(stored("in_proj_b.weight")),
        "ssm_conv1d.weight": np.concatenate([conv[:128], tiled(conv[128:])]),
        "ssm_a": tiled(-np.exp(stored("A_log"))),
        "ssm_dt.bias": tiled(stored("dt_bias")),
        "ssm_norm.weight": stored("linear_attn.norm.weight"),
        "ssm_out.weight": tiled(stored("out_proj.weight").T).T,
        "post_attention_norm.weight": 1 + stored("0.post_attention_layernorm.weight"),
    }
    assert_tensors(file, 0, expected)
    assert file.keys["qwen35.full_attention_interval"] == 2
    assert file.keys["qwen35.rope.dimension_sections"] == [3, 3, 2, 0]


def test_qwen3_next_separates_its_fused_projection(exported):
    file, stored = exported("qwen3-next")
    by_head = np.split(stored("in_proj_qkvz.weight").reshape(2, -1, 128), [32, 64, 160], axis=1)
    *qkv, z = (part.reshape(-1, 128) for part in by_head)
    expected = {
        "attn_qkv.weight": np.concatenate(qkv),
        "attn_gate.weight": z,
        "ssm_ba.weight": stored("in_proj_ba.weight"),
        "ffn_gate_inp_shexp.weight": stored("0.mlp.shared_expert_gate.weight")[0],
    }
    assert_tensors(file, 0, expected)


def test_gemma4_lists_what_differs_between_its_layers(exported):
    file, stored = exported("gemma4")
    assert file.keys["gemma4.feed_forward_length"] == [192, 192, 384, 384]
    assert file.keys["gemma4.attention.sliding_window_pattern"] == [True, False] * 2
    assert [file.keys[f"gemma4.attention.key_length{end}"] for end in ("", "_swa")] == [32, 16]
    assert file.keys["gemma4.attention.shared_kv_layers"] == 2
    assert file.values["rope_freqs.weight"].tolist() == pytest.approx([1] * 4 + [1e30] * 12)
    table = stored("embed_tokens_per_layer.weight")[: file.keys["gemma4.vocab_size"]]
    assert np.array_equal(file.values["per_layer_token_embd.weight"], table)
    assert_tensors(file, 3, {"layer_output_scale.weight": stored("3.layer_scalar")})


@pytest.mark.slow
def test_the_per_layer_table_is_never_in_memory_whole(kbit, exportable, tmp_path, figure):
    folder, tokens, width = exportable("gemma4"), 2**16, 1024
    shapes = {
        "embed_tokens.weight": (tokens, 128),
        "embed_tokens_per_layer.weight": (tokens, 4 * width),
        "per_layer_model_projection.weight": (4 * width, 128),
        "per_layer_projection_norm.weight": (width,),
        "per_layer_input_gate.weight": (width, 128),
        "per_layer_projection.weight": (128, width),
    }
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if shape := shapes.get(".".join(name.split(".")[-2:])):
            tensors[name] = tensor.new_ones(shape)
    save_file(tensors, folder / "model.safetensors")
    sizes = {"vocab_size_per_layer_input": tokens, "hidden_size_per_layer_input": width}
    edit_json(folder / "config.json", vocab_size=tokens, **sizes)
    used = kbit.peak_memory("export", folder, "--type", "bf16", "-o", tmp_path / "x.gguf")
    table = 2 * tokens * 4 * width
    figure(f"exporting a per-layer table of {table / 1e6:.0f} MB peaks at {used / 1e6:.0f} MB")
    assert used < table / 3


def test_gpt_oss_separates_gate_and_up(exported):
    file, stored = exported("gpt-oss")
    weights = stored("0.mlp.experts.gate_up_proj").swapaxes(1, 2)
    biases = stored("0.mlp.experts.gate_up_proj_bias")
    for first, name in enumerate(["ffn_gate_exps", "ffn_up_exps"]):
        expected = {f"{name}.weight": weights[:, first::2], f"{name}.bias": biases[:, first::2]}
        assert_tensors(file, 0, expected)


def test_latent_attention_is_stored_for_absorbing(exported):
    file, stored = exported("glm4-moe-lite")
    by_head = stored("0.self_attn.kv_b_proj.weight").reshape(4, -1, 64)
    down = stored("0.self_attn.kv_a_proj_with_mqa.weight")
    expected = {
        "attn_k_b.weight": by_head[:, :32].swapaxes(1, 2),
        "attn_v_b.weight": by_head[:, 32:],
        # The factor turns the file's one epsilon into the latent's.
        "attn_kv_a_mqa.weight": np.concatenate([down[:64] * (0.1 / 1e-6) ** 0.5, down[64:]]),
    }
    assert_tensors(file, 0, expected)


def test_small_tensors_stay_unquantized(exportable, export):
    file = File(export(exportable("nemotron-h-moe"), "--type", "q4_0"))
    assert file.keys["general.architecture"] == "nemotron_h_moe"
    assert file.keys["nemotron_h_moe.attention.head_count_kv"] == [0, 2, 0]
    assert file.keys["nemotron_h_moe.feed_forward_length"] == [0, 0, 64]
    small = ["ssm_conv1d.weight", "ssm_conv1d.bias", "ssm_a", "ssm_d", "ssm_norm.weight"]
    small = [f"blk.0.{name}" for name in small] + ["blk.2.ffn_gate_inp.weight"]
    assert {file.types[name] for name in small} == {Type.F32}
    assert file.types["blk.0.ssm_in.weight"] == Type.Q4_0
    assert file.values["blk.0.ssm_norm.weight"].shape == (2, 96)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("qwen3.5", {"linear_value_head_dim": 16}, "linear_value_head_dim"),
        ("qwen3.5", {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ("qwen3.5", {"layer_types": ["linear_attention"] * 2}, "no attention layer"),
        ("qwen3-moe", {"mlp_only_layers": [0]}, "dense layers"),
        ("qwen3-next", {"mlp_only_layers": [0]}, "dense layers"),
        ("gemma4", {"layer_types": ["full_attention", "sliding_attention"] * 2}, "shared KV"),
        ("gpt-oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm3", {"use_attention_gate": False}, "use_attention_gate"),
        ("granite-hybrid", {"mamba_expand": 1}, "mamba_expand"),
        ("granite-hybrid", {"time_step_limit": [0.1, 1.0]}, "time_step_limit"),
        ("nemotron-h-moe", {"hybrid_override_pattern": "M*E-", "num_hidden_layers": 4}, "dense"),
        ("olmo3", {"layer_types": ["full_attention"] * 4}, "no sliding-window layer"),
        ("deepseek-v3", {"num_hidden_layers": 27}, "q_lora_rank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_llama_cpp_lacks_is_named(kbit, tmp_path, name, changes, reason):
    kind, settings = tiny_configs.RUNNABLE[name]
    config = tiny_configs.SIZES | settings | changes | {"model_type": kind}
    (tmp_path / "model").mkdir()
    # A model is refused before its weights are needed.
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    message = kbit.error("export", tmp_path / "model", "-o", tmp_path / "x.gguf")
    assert reason in message
    assert "cannot run" in message


def test_no_published_config_is_refused(kbit, tmp_path):
    configs = sorted(SHARED_DATA.glob("new-families/configs/*/config.json"))
    if not configs:
        pytest.skip("the outside configs are not present")
    (tmp_path / "model").mkdir()
    for path in configs:
        config = read_json(path)
        config.pop("quantization_config", None)
        (tmp_path / "model/config.json").write_text(json.dumps(config))
        # The tokenizer is looked for once the architecture has passed.
        message = kbit.error("export", tmp_path / "model", "-o", tmp_path / "x.gguf")
        assert "no tokenizer.json" in message, path


def test_a_lora_that_llama_cpp_would_skip_is_refused(kbit, exportable, train, tmp_path):
    adapter = train(exportable("gemma4"))
    message = kbit.error("export", adapter, "--adapter-only", "-o", tmp_path / "x.gguf")
    assert "per_layer_model_projection" in message


def test_untruncated_yarn_gets_a_warning_in_gpt_oss(kbit, tmp_path):
    kind, settings = tiny_configs.RUNNABLE["gpt-oss"]
    rope = {"rope_parameters": tiny_configs.YARN | {"truncate": False}}
    model = families.save_native(tmp_path / "model", kind, **settings | rope)
    assert "as if truncate were on" in kbit("export", model, "-o", tmp_path / "x.gguf").stderr


@pytest.mark.parametrize(("start", "model"), [("{{ bos_token }}", "gemma4"), ("", "llama")])
def test_gemma4s_tokenizer_model_always_adds_bos(export, tmp_path, start, model):
    kind, settings = tiny_configs.RUNNABLE["gemma4-unified"]
    folder = families.save_native(tmp_path / "model", kind, **settings | {"vocab_size": 2100})
    vocabularies.gemma4().save(str(folder / "tokenizer.json"))
    template = start + "{{ messages[0].content }}"
    vocabularies.write_settings(folder, bos_token="<s>", chat_template=template)
    keys = File(export(folder)).keys
    assert keys["tokenizer.ggml.model"] == model
    assert keys["tokenizer.ggml.add_bos_token"] == bool(start)
    types = dict(zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True))
    assert (types["<s>"], types["<|tool_call>"]) == (TokenType.CONTROL, TokenType.USER_DEFINED)


def test_the_stop_tokens_of_the_chat_syntax_are_included(llama, export, tmp_path):
    template = SHARED_DATA / "new-families/chat-templates/Gemma-4-E2B.jinja"
    if not template.exists():
        pytest.skip("the outside templates are not present")
    model = shutil.copytree(llama, tmp_path / "model")
    saved = model / "tokenizer.json"
    saved.write_text(saved.read_text().replace("<s>", "<|tool_response>"))
    vocabularies.write_settings(model, eos_token="</s>")
    file = File(export(model, "--chat-template", template))
    assert 'PARAMETER stop "<|tool_response>"' in file.modelfile
