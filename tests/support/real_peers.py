"""Checks `fusewright.compat` against Liger and FLA themselves. They change transformers, so this is a process apart."""

import importlib
import inspect
import itertools
import operator
import pkgutil
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from transformers import LlamaConfig
from triton.runtime.autotuner import Autotuner

from tests.compat.subclasses import distillation

STANDS_FOR = {"liger_kernel": "fusewright.compat.liger", "fla": "fusewright.compat.fla"}
MOVED = {"modules.convolution": "modules.causal_conv1d.ops", "modules.l2norm": "modules.norm.l2norm"}
"""Axolotl imports these from where an earlier FLA had them."""
NOT_COMPARED = ("modules.conv", "utils", "transformers.trainer.orpo_trainer")
"""The last needs an older TRL. Its one name is compared in `transformers.fsdp`."""
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def both(library, path):
    module, _, name = path.rpartition(".")
    homes = f"{STANDS_FOR[library]}.{module}", f"{library}.{MOVED.get(module, module)}"
    return [getattr(importlib.import_module(home), name) for home in homes]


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
        if "._" in found.name or path in NOT_COMPARED:
            continue
        for name in getattr(importlib.import_module(found.name), "__all__", ()):
            if not hasattr(importlib.import_module(f"{library}.{MOVED.get(path, path)}"), name):
                continue  # it is in another of their modules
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
    for check in (liger_kernel_helpers, liger_loss_passes, liger_log_probs, liger_distillation, liger_redirection):
        check(library)


def liger_kernel_helpers(library):
    ours, theirs = both(library, "ops.utils.calculate_settings")
    assert all(ours(n) == theirs(n) for power in range(17) for n in (2**power - 1, 2**power, 2**power // 2 + 1))
    ours, theirs = both(library, "ops.utils.compare_version")
    release = torch.__version__.partition("+")[0]
    orders, versions = (operator.ge, operator.lt, operator.eq), ("2.4.0", release, "10.0")
    assert all(ours(*case) == theirs(*case) for case in itertools.product(("torch", "absent"), orders, versions))
    assert operator.eq(*both(library, "ops.utils.torch_to_triton_dtype"))
    for guard in both(library, "ops.utils.ensure_contiguous"):
        strides = guard(lambda ctx, a, n, b: (a.stride(), n, b.stride()))
        assert strides(None, torch.ones(2, 3).T, 5, b=torch.ones(4, 2).T) == ((2, 1), 5, (4, 1))


def liger_loss_passes(library):
    x, weight, bias, upstream = (torch.randn(shape, device=DEVICE) for shape in ((6, 16), (11, 16), 11, 6))
    target = torch.tensor([1, -100, 3, 4, 0, 10], device=DEVICE)
    forwards, backwards = (
        both(library, f"ops.fused_linear_cross_entropy.fused_linear_cross_entropy_{name}")
        for name in ("forward", "backward")
    )
    trains = {"compute_gradients": True, "weight_requires_grad": True}
    for options in (
        {},
        {"compute_gradients": True, "return_token_accuracy": True, "label_smoothing": 0.1},
        trains | {"bias": bias, "lse_square_scale": 0.1, "return_z_loss": True, "return_predicted_tokens": True},
        trains | {"reduction": "none", "token_grad_output": upstream},
    ):
        found = [forward(x, weight, target, **options) for forward in forwards]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
        scaled = [backward(upstream[0], *one[4:]) for backward, one in zip(backwards, found, strict=True)]
        torch.testing.assert_close(*scaled, rtol=1e-4, atol=1e-4)


def liger_log_probs(library):
    logits, ids = torch.randn(2, 5, 11, device=DEVICE), torch.randint(11, (2, 7), device=DEVICE)
    for options in ({}, {"temperature": 2.0, "mask": (ids % 3 != 0).int()}):
        scores = both(library, "ops.grpo_loss.fused_selective_log_softmax")
        torch.testing.assert_close(*(score(logits, ids, **options) for score in scores))


def liger_distillation(library):
    bases = both(library, "chunked_loss.fused_linear_distillation.LigerFusedLinearDistillationBase")
    heads = torch.randn(9, 8), torch.randn(11, 8), torch.randn(9, 6), torch.randn(13, 6)
    given = *heads, torch.tensor([1, 2, -100, 3, 4, 5, -100, 6, 10]), torch.randn(11)
    for options in ({}, {"compute_ce_loss": False}, {"temperature": 2.0, "beta": 0.2, "weight_hard_loss": 0.1}):
        check_values([distillation(base, chunk_size=4, **options).apply for base in bases], *given)
    torch.testing.assert_close(*(distillation(base, return_soft_hard_loss=True).apply(*given) for base in bases))
    torch.testing.assert_close(*(base.chunk_forward(*given) for base in bases))


def liger_redirection(library):
    """Only inside FSDP's own call is the weight in the dtype that it computes in."""
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    found, x = [], torch.randn(3, 8, device=DEVICE)
    for kind in both(library, "transformers.fsdp._FSDPForwardRedirection"):
        torch.manual_seed(0)
        head = torch.nn.Linear(8, 4, device=DEVICE)
        wrapper = FullyShardedDataParallel(head, device_id=x.device, mixed_precision=MixedPrecision(torch.bfloat16))
        y = kind()(wrapper, lambda head, x, scale: scale * head(x) + head.weight.sum(), head, x, scale=2)
        y.sum().backward()
        assert y.dtype == torch.bfloat16
        found.append([y, [parameter.grad for parameter in wrapper.parameters()], wrapper(x)])
    torch.testing.assert_close(*found)
    dist.destroy_process_group()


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
    fla_passes(library)
    fla_mambas(library)


def fla_mambas(library):
    """A padded prefill with its gradients, and then decoding."""
    x, mask = torch.randn(2, 11, 16, device=DEVICE), torch.ones(2, 9, dtype=torch.int64, device=DEVICE)
    mask[0, :3] = 0
    second = {"head_dim": 8, "chunk_size": 4}
    for name, options in (
        ("Mamba", {"intermediate_size": 32, "use_bias": True}),
        ("Mamba2", second),
        ("Mamba2", second | {"norm_before_gate": True, "dt_limit": (0.1, 0.6), "use_conv_bias": False}),
        ("Mamba2", second | {"rmsnorm": False, "D_has_hdim": True}),
    ):
        found = []
        for layer in twins(library, f"layers.{name}", hidden_size=16, state_size=4, layer_idx=0, **options):
            cache = importlib.import_module("fla.models.cache_utils").Cache()
            (y := layer(x[:, :9], mask, cache, True)[0][mask > 0]).sin().sum().backward()
            with torch.no_grad():
                later = [layer(token, None, cache, True)[0] for token in x[:, 9:].split(1, 1)]
            found.append([y, later, {name: one.grad for name, one in layer.named_parameters()}])
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def fla_passes(library):
    def same(run, *paths, tolerance=1e-4):
        found = [run(*functions) for functions in zip(*(both(library, path) for path in paths), strict=True)]
        torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)

    q, k, v, do = torch.randn(4, 1, 70, 1, 16, device=DEVICE)
    x, dy, weight, edges = (
        q[:, :, 0],
        do[:, :, 0],
        k[0, :16, 0, :4].contiguous(),
        torch.tensor([0, 3, 70], device=DEVICE),
    )
    beta, options = torch.rand(1, 70, 1, device=DEVICE), {"activation": "silu", "cu_seqlens": edges}

    def norm(forward, backward):
        return *(found := forward(q)), backward(*found, do)

    def convolution(forward, backward):
        return forward(x, weight, v[0, 0, 0], None, **options), backward(x, dy, None, weight, v[0, 0, 0], **options)

    def rule(forward, backward):
        g, o, kept, state, *_ = forward(q, unit := F.normalize(k, dim=-1), v, -beta, beta, 0.25, None, True)
        return o, state, kept.shape, backward(q, unit, v, g, beta, kept, 0.25, None, do, state)

    same(norm, "modules.l2norm.l2norm_fwd", "modules.l2norm.l2norm_bwd")
    same(convolution, *(f"modules.convolution.causal_conv1d_{name}" for name in ("fwd", "bwd")))
    passes = (f"ops.gated_delta_rule.chunk.chunk_gated_delta_rule_{name}" for name in ("fwd", "bwd"))
    if DEVICE == "cuda":  # Triton's interpreter cannot run FLA's rule
        same(rule, *passes, tolerance=2e-2)  # it multiplies in TF32


if __name__ == "__main__":
    torch.manual_seed(0)
    Autotuner._bench = lambda *args, **options: [0.0] * 3  # the first will do
    for check in (check_signatures, globals()[sys.argv[1]]):
        check(sys.argv[1])
        print("ok:", check.__name__)
