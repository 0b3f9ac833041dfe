"""Several ranks give the logits of one, which the other tests here compare with transformers."""

import numpy as np
import pytest

from support import oracle, tiny_configs
from support.adapters import ALL_LINEAR, KINDS, make_adapter
from support.oracle import EXACT, INT8_TOLERANCE, TOLERANCE

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
slow = pytest.mark.slow


@pytest.fixture
def gap(evaluate):
    """The largest difference from one rank's logits, as a fraction of their range."""

    def measure(model, *options, ranks=(2, 4), context=150):
        one, *others = (
            evaluate(model, *options, *EXACT, "-tp", count, context=context)["logits"]
            for count in (1, *ranks)
        )
        return max(np.abs(logits - one).max() for logits in others) / np.ptp(one)

    return measure


@pytest.mark.parametrize("name", ["phi3", "baichuan2-13b", "chatglm3"])
def test_fused_weights(family, gap, quantize, train, name):
    model = family(name).folder
    assert gap(model, ranks=[2]) <= TOLERANCE
    assert gap(quantize(model), "--adapter", train(model), ranks=[4]) <= TOLERANCE


def test_an_adapter_on_fused_modules_equals_the_merged_model(family, error_against, tmp_path):
    folder = family("phi3").folder
    targets = ["qkv_proj", "gate_up_proj"]
    merged = make_adapter(oracle.load(folder), tmp_path, target_modules=targets).merge_and_unload()
    options = ["--adapter", tmp_path, "--quant", "none", *EXACT]
    assert error_against(merged, folder, *options, "-tp", 2) <= TOLERANCE


@slow
@pytest.mark.parametrize("name", tiny_configs.ALL)
def test_every_family_and_format(family, gap, quantize, train, figure, name):
    model = family(name).folder
    gaps = []
    for adapter in ([], ["--adapter", train(model)]):
        for quant in ("nf4", "fp4"):
            how = ["--quant", quant, "--double-quant"]
            gaps += [gap(model, *how, *adapter), gap(quantize(model, *how), *adapter)]
    figure(f"{name} at 2 and 4 ranks: {max(gaps):.1e} of the logits' range")
    assert max(gaps) <= TOLERANCE
    assert gap(model, "--quant", "none", *adapter, ranks=[3]) <= TOLERANCE
    # A sum that rounds otherwise can send a token to another expert.
    limit = 0.1 if family(name).has_experts else INT8_TOLERANCE
    assert gap(model, "--quant", "int8", *adapter, ranks=[2], context=48) <= limit


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_adapter(base, gap, tmp_path, kind):
    name, settings = KINDS[kind]
    make_adapter(oracle.load(base(name)), tmp_path, **settings)
    assert gap(base(name), "--adapter", tmp_path, ranks=[4]) <= TOLERANCE


@slow
@pytest.mark.parametrize("size", [32, 256])
def test_blocks_and_heads_that_cuts_fall_inside(save, gap, tmp_path, size):
    model = save(head_dim=24, intermediate_size=203, num_key_value_heads=2)
    make_adapter(oracle.load(model), tmp_path, use_dora=True, **ALL_LINEAR)
    assert gap(model, "--quant-block-size", size, "--adapter", tmp_path, ranks=[3, 4]) <= TOLERANCE


def test_smollm2(smollm2, gap, figure):
    error = gap(smollm2, ranks=[3], context=48)
    figure(f"SmolLM2-135M at 3 ranks: {error:.1e} of the logits' range")
    assert error <= TOLERANCE
