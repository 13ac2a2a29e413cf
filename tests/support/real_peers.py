"""Checks `fusewright.compat` against Liger and FLA themselves. They change transformers, so this is a process apart."""

import importlib
import inspect
import pkgutil
import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from transformers import LlamaConfig
from triton.runtime.autotuner import Autotuner

STANDS_FOR = {"liger_kernel": "fusewright.compat.liger", "fla": "fusewright.compat.fla"}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def both(library, path):
    module, _, name = path.rpartition(".")
    return [getattr(importlib.import_module(f"{root}.{module}"), name) for root in (STANDS_FOR[library], library)]


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [one for one in found if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]


def takes_the_calls_of(own, real):
    """`in_place` has no effect here, so its default may differ."""
    ours, theirs = parameters(own), parameters(real)
    return len(ours) >= len(theirs) and all(
        a.name == b.name and (b.default is b.empty or a.default == b.default or a.name == "in_place")
        for a, b in zip(ours, theirs, strict=False)
    )


def check_signatures(library):
    """Ours may go on after theirs, with keywords that they take as `**kwargs`."""
    ours, count, wrong = importlib.import_module(STANDS_FOR[library]), 0, []
    for found in pkgutil.walk_packages(ours.__path__, f"{ours.__name__}."):
        path = found.name.removeprefix(f"{ours.__name__}.")
        if "._" in found.name or path in ("modules.conv", "modules.convolution", "utils"):
            continue
        for name in getattr(importlib.import_module(found.name), "__all__", ()):
            if not hasattr(importlib.import_module(f"{library}.{path}"), name):  # it is in another of their modules
                continue
            mine, theirs = both(library, f"{path}.{name}")
            if not callable(theirs) or inspect.isbuiltin(theirs) or inspect.ismethod(theirs) or name == "FLACPContext":
                continue
            count += 1
            for own, real in ((mine, theirs), *[(getattr(mine, "forward", 0), getattr(theirs, "forward", 0))]):
                if real and not takes_the_calls_of(own, real):
                    wrong.append((path, name, parameters(own), parameters(real)))
    assert count > 15 and not wrong, "\n".join(map(str, wrong))


def check_values(functions, *args, **options):
    """With the gradients of the float arguments."""
    results = []
    for function in functions:
        given = [x.to(DEVICE, copy=True) if torch.is_tensor(x) else x for x in args]
        floats = [x.requires_grad_() for x in given if torch.is_tensor(x) and x.is_floating_point()]
        y = function(*(x.clone() if torch.is_tensor(x) else x for x in given), **options)
        y = torch.cat([part.flatten() for part in y if part is not None]) if isinstance(y, tuple) else y
        results.append([y.detach().clone()])
        y.sin().sum().backward()
        results[-1] += [x.grad for x in floats[:2]]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def twins(library, path, *args, **options):
    ours, theirs = (kind(*args, **options).to(DEVICE) for kind in both(library, path))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def liger_kernel(library):
    if DEVICE == "cpu":  # Triton's interpreter cannot run these two
        tiled = importlib.import_module("liger_kernel.transformers.tiled_mlp")
        tiled.LigerSiLUMulFunction = SimpleNamespace(apply=lambda gate, up: F.silu(gate) * up)
        tiled.LigerGELUMulFunction = SimpleNamespace(apply=lambda gate, up: F.gelu(gate, approximate="tanh") * up)
    x, labels = torch.randn(2, 5, 16), torch.randint(11, (2, 5))
    for kind, activation in (("SwiGLU", "silu"), ("GEGLU", "gelu_pytorch_tanh")):
        config = LlamaConfig(hidden_size=16, intermediate_size=32, num_attention_heads=2, hidden_act=activation)
        check_values(twins(library, f"transformers.LigerTiled{kind}MLP", config, 2), x)
    loss = both(library, "transformers.model.loss_utils.LigerForCausalLMLoss")
    check_values(loss, x, torch.randn(11, 16), labels, 16, num_items_in_batch=7, use_cache=False)
    angles = torch.randn(5, 4).repeat(1, 2)
    rotate = both(library, "transformers.rope.liger_rotary_pos_emb_vision")
    check_values(rotate, *torch.randn(2, 5, 2, 8), angles.cos(), angles.sin())


def fla(library):
    for bound in (None, -5.0):
        gate = both(library, "ops.kda.gate.fused_kda_gate")
        check_values(gate, torch.randn(1, 5, 2, 16), torch.randn(2), torch.randn(32), bound)
    check_values(twins(library, "modules.FusedLayerNormGated", 16, bias=True), *torch.randn(2, 2, 5, 16))
    x, cache, weight = torch.randn(3, 1, 16), torch.randn(3, 16, 4), torch.randn(16, 4)
    found = [
        update(x.to(DEVICE), cache.to(DEVICE, copy=True), x.to(DEVICE), weight.to(DEVICE), activation="silu")
        for update in both(library, "modules.causal_conv1d.causal_conv1d_update")
    ]
    torch.testing.assert_close(*found)
    mask = torch.tensor([[0, 1, 1], [1, 1, 1]], device=DEVICE)
    torch.testing.assert_close(*(unpad(mask) for unpad in both(library, "layers.utils.get_unpad_data")))
    check_values(both(library, "layers.utils.pad_input"), torch.randn(2, 4), torch.tensor([1, 4]), 2, 3)


if __name__ == "__main__":
    torch.manual_seed(0)
    Autotuner._bench = lambda *args, **options: [0.0] * 3  # the first will do
    for check in (check_signatures, globals()[sys.argv[1]]):
        check(sys.argv[1])
        print("ok:", check.__name__)
