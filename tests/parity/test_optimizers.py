"""Each optimizer against the one that Trainer builds under its name, on fixed gradients."""

import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import Trainer

from support.program import PROGRAM

DRIVER = PROGRAM.parents[1] / "tests/optimizer_driver"
pytestmark = pytest.mark.skipif(not DRIVER.exists(), reason="needs a build with the unit tests")

RATE, DECAY = 1e-2, 0.1
# Enough for 8-bit state, with a short last block.
SIZE = 20 * 256 + 77


def problem(size=SIZE):
    """A parameter and 20 gradients, whose elements drift and differ a thousandfold in size."""
    random = np.random.default_rng(0)
    sizes = 10 ** random.uniform(-4, -1, size)
    gradients = sizes * (random.normal(size=(20, size)) + random.normal(size=size))
    return random.normal(0, 0.02, size).astype(np.float32), gradients.astype(np.float32)


def ours(name, start, gradients, arguments="", rate=RATE, clip=0):
    words = map(str, [DRIVER, name, arguments, rate, DECAY, clip, start.size])
    output = subprocess.check_output(list(words), input=start.tobytes() + gradients.tobytes())
    return np.frombuffer(output, np.float32)


def theirs(name, start, gradients, arguments="", clip=0):
    adam = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}
    settings = SimpleNamespace(optim=name, optim_args=arguments, learning_rate=RATE, **adam)
    kind, keywords = Trainer.get_optimizer_cls_and_kwargs(settings)
    parameter = torch.nn.Parameter(torch.tensor(start))
    optimizer = kind([{"params": [parameter], "weight_decay": DECAY}], **keywords)
    for gradient in gradients:
        parameter.grad = torch.tensor(gradient)
        if clip:
            torch.nn.utils.clip_grad_norm_(parameter, clip)
        optimizer.step()
    return parameter.detach().numpy()


def relative_error(name, size=SIZE, **options):
    start, gradients = problem(size)
    expected = theirs(name, start, gradients, **options)
    difference = ours(name, start, gradients, **options) - expected
    return np.linalg.norm(difference) / np.linalg.norm(expected - start)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("adamw_torch", ""),
        ("adamw_torch_fused", ""),
        ("adamw_8bit", ""),
        ("adamw_bnb_8bit", ""),
        ("lion_32bit", ""),
        ("lion_8bit", ""),
        ("ademamix", ""),
        ("ademamix", "beta1=0.8, beta2=0.9, beta3=0.99, alpha=3, eps=1e-4, t_alpha=8, t_beta3=12"),
        ("ademamix_8bit", "beta3=0.99"),
        ("rmsprop_bnb", ""),
        ("rmsprop_bnb_32bit", ""),
        ("rmsprop_bnb_8bit", ""),
        ("rmsprop", "alpha=0.9,eps=1e-4"),
        ("sgd", ""),
        ("sgd", "momentum=0.9"),
        ("adagrad", ""),
        ("adagrad", "lr_decay=0.1,eps=1e-3"),
    ],
)
def test_updates_match(name, arguments):
    assert relative_error(name, arguments=arguments) < (1e-3 if "8bit" in name else 1e-5)


def test_a_small_tensor_keeps_32_bit_state():
    assert relative_error("adamw_8bit", size=4095) < 1e-5


@pytest.mark.parametrize("clip", [0.5, 100])
def test_clipping_matches(clip):
    assert relative_error("sgd", clip=clip) < 1e-5


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("family", ["adamw", "lion", "ademamix"])
def test_paging_changes_no_bit(family, bits):
    plain = f"{family}_{bits}bit"
    plain = {"adamw_32bit": "adamw_torch", "ademamix_32bit": "ademamix"}.get(plain, plain)
    # Large enough to be paged in parts.
    start, gradients = problem(140_001)
    paged = ours(f"paged_{family}_{bits}bit", start, gradients[:4])
    assert paged.tobytes() == ours(plain, start, gradients[:4]).tobytes()


@pytest.mark.parametrize("name", ["lion_32bit", "lion_8bit", "paged_lion_32bit", "paged_lion_8bit"])
def test_lion_decays_the_weight_and_not_the_gradient(name):
    weight, gradient = np.ones(SIZE, np.float32), np.full(SIZE, -0.01, np.float32)
    assert ours(name, weight, gradient, rate=0.1) == pytest.approx(1.09)
