"""Look-alikes are declined with a reason, and true matches are fused whatever their names."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright as fw
from tests.support.models import assert_same_step, make_batch, step, tiny, twins


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.g, self.formula = nn.Parameter(torch.randn(8)), formula

    def forward(self, x):
        return self.formula(self, x)


class Block(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.c, self.b, self.a = nn.Linear(12, 8), nn.Linear(8, 12), nn.Linear(8, 12)
        self.drop, self.formula = nn.Dropout(0.5), formula

    def forward(self, x):
        return self.formula(self, x)


def rms(x, eps=1e-5):
    return x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt()


def assert_unchanged_by_patch(module, *inputs):
    stock = copy.deepcopy(module)
    report = fw.patch(module)
    results = []
    for subject in (module, stock):
        torch.manual_seed(0)
        output = subject(*inputs)
        results.append(
            (output, torch.autograd.grad(output.square().sum(), list(subject.parameters()), allow_unused=True))
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    return report


MATCHES = [
    (Norm, lambda m, x: m.g * rms(x, 3e-4), "rms_norm"),
    (Norm, lambda m, x: (m.g + 1) * x / (x.square().sum(-1, keepdim=True) / 8 + 1e-12).sqrt(), "rms_norm, 1 + weight"),
    (Norm, lambda m, x: m.g * rms(x - x.mean(-1, keepdim=True)), "layer_norm"),
    (Block, lambda m, x: m.c(m.b(x) * F.silu(m.a(x))), "swiglu"),
    (Block, lambda m, x: m.c(F.gelu(m.a(x)) * m.b(x)), "geglu, exact"),
    (Block, lambda m, x: m.drop(m.c(m.drop(F.gelu(m.a(x), approximate="tanh") * m.b(x)))), "geglu, tanh"),
]


@pytest.mark.parametrize(("kind", "formula", "what"), MATCHES, ids=[case[2] for case in MATCHES])
@pytest.mark.parametrize("scale", [1.0, 1e-3])
def test_matches(kind, formula, what, scale):
    report = assert_unchanged_by_patch(kind(formula), scale * torch.randn(3, 8))
    assert report.patched[""].startswith(what)


LOOKALIKES = {
    "epsilon outside the root": (Norm, lambda m, x: m.g * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6)),
    "unbiased variance": (Norm, lambda m, x: m.g * (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()),
    "detached statistics": (Norm, lambda m, x: m.g * x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt().detach()),
    "clamp beyond every probe": (Norm, lambda m, x: m.g * rms(x.clamp(-1e9, 1e9))),
    "groups": (Norm, lambda m, x: m.g * rms(x.unflatten(-1, (2, 4))).flatten(-2)),
    "differs in evaluation": (Norm, lambda m, x: m.g * rms(x) * (1 if m.training else 2)),
    "differs in bfloat16": (Norm, lambda m, x: m.g * rms(x, torch.finfo(x.dtype).eps)),
    "clamped gate": (Block, lambda m, x: m.c(F.silu(m.a(x).clamp(max=50)) * m.b(x))),
    "quick gelu": (Block, lambda m, x: m.c((lambda g: g * torch.sigmoid(1.702 * g))(m.a(x)) * m.b(x))),
    "dropout hidden in evaluation": (Block, lambda m, x: F.dropout(m.c(F.silu(m.a(x)) * m.b(x)), 0.1, m.training)),
    "residual": (Block, lambda m, x: x + m.c(F.silu(m.a(x)) * m.b(x))),
    "scaled input": (Block, lambda m, x: m.c(F.silu(m.a(2 * x)) * m.b(x))),
    "detached gate": (Block, lambda m, x: m.c(F.silu(m.a(x)).detach() * m.b(x))),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_declined(name):
    kind, formula = LOOKALIKES[name]
    report = fw.patch(kind(formula).eval())
    assert not report.patched and report.skipped[""].startswith("it")


def test_instances_of_one_class_are_judged_apart():
    report = fw.patch(tiny("gemma3n_text", activation_sparsity_pattern=[0.95, 0.0, 0.0, 0.0]))
    assert "model.layers.0.mlp" in report.skipped and report.patched["model.layers.1.mlp"] == "geglu, tanh"


@pytest.mark.parametrize("path", ["mlp.gate_proj", "mlp.act_fn", "mlp.down_proj", "self_attn.k_proj"])
@pytest.mark.parametrize("change", ["hook", "pre-hook", "backward hook", "forward"])
def test_changes_to_children_after_patching_are_honoured(path, change):
    stock, patched = twins()
    for model in (stock, patched):
        child = model.model.layers[0].get_submodule(path)
        if change == "hook":
            child.register_forward_hook(lambda module, args, output: 2 * output)
        elif change == "pre-hook":
            child.register_forward_pre_hook(lambda module, args: 2 * args[0])
        elif change == "backward hook":
            child.register_full_backward_hook(lambda module, grads, _: (2 * grads[0],))
        else:
            child.forward = lambda x, forward=child.forward: 2 * forward(x)
    assert_same_step(step(patched, make_batch()), step(stock, make_batch()))


def test_activation_with_its_own_forward_is_declined():
    model = tiny()
    model.model.layers[1].mlp.act_fn.forward = F.relu
    assert fw.patch(model).skipped == {"model.layers.1.mlp": "other code has replaced its activation's forward"}


def test_global_hooks_see_every_module():
    counts = []
    for model in twins():
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda module, *_, seen=seen: seen.append(type(module))):
            step(model, make_batch())
        counts.append([kind for kind in seen if kind.__name__ != "Func"])  # the rotary function, in module form
    assert counts[0] == counts[1]


def test_activation_replaced_after_patching_is_honoured():
    stock, patched = twins()
    for model in (stock, patched):
        model.model.layers[0].mlp.act_fn = nn.ReLU()
    assert_same_step(step(patched, make_batch()), step(stock, make_batch()))


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3", "gpt2", "cohere"])
@pytest.mark.parametrize("mode", ["autocast", "bfloat16", "float32 norms"])
def test_every_module_returns_the_stock_dtype(model_type, mode, backend, device):
    def dtypes(model):
        if mode != "autocast":
            model.to(torch.bfloat16)
        for module in model.modules():
            if mode == "float32 norms" and "Norm" in type(module).__name__:
                module.float()
        seen = []
        for module in model.modules():
            module.register_forward_hook(lambda m, args, out: seen.append((type(m), getattr(out, "dtype", None))))
        with torch.autocast(device.type, torch.bfloat16, enabled=mode != "bfloat16"):
            outputs = model(**{**make_batch(device), "use_cache": True})
        layer = outputs.past_key_values.layers[0]
        return (
            [entry for entry in seen if "activation" not in entry[0].__module__],
            outputs.loss.dtype,
            layer.keys.dtype,
        )

    stock, patched = twins(model_type, device, num_hidden_layers=1)
    for module in patched.modules():  # hooks on an activation would send its MLP down the stock path
        if "activation" in type(module).__module__:
            module.register_forward_hook = lambda hook: None
    assert dtypes(patched) == dtypes(stock)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_only_large_norms_leave_pytorchs_own_kernel(model_type, device):
    model = twins(model_type, device)[1]
    norm = next(module for module in model.modules() if "Norm" in type(module).__name__)
    small, large = (torch.randn(1, tokens, 64, device=device) for tokens in (8, 2**17))
    assert fw.explain(norm, large).backend == "triton"
    with pytest.raises(TypeError, match="called no fusewright op"):
        fw.explain(norm, small)
    for x in (small, large):
        torch.testing.assert_close(norm(x), type(norm).forward(norm, x))


def spin(q, k, cos, sin):
    def one(x):
        return (
            x * cos[:, None] + torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1) * sin[:, None]
        )

    return one(q), one(k)


def spin_backwards(q, k, cos, sin):
    return spin(q, k, cos, -sin)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


FACTOR = 1.0


class Attention(nn.Module):
    @doubled
    def forward(self, q, cos, sin, *, brand_new_keyword=0.0):
        return FACTOR * sum(spin(q, q, cos, sin=sin)) + brand_new_keyword


class BackwardsAttention(nn.Module):
    def forward(self, q, cos, sin):
        return spin_backwards(q, q, cos, sin)


def test_rotary_keeps_decorators_keywords_and_live_globals(monkeypatch):
    module, inputs = Attention(), (torch.randn(2, 3, 5, 8), torch.randn(2, 5, 8), torch.randn(2, 5, 8))
    assert fw.patch(module).patched == {"": "rope, half-split"}
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert fw.explain(module, *inputs).op == "rope"
    torch.testing.assert_close(module(*inputs, brand_new_keyword=1.0), Attention()(*inputs, brand_new_keyword=1.0))
    unprobed = inputs[0], inputs[1][:, :1], inputs[2][:, :1]  # tables that broadcast over the tokens
    torch.testing.assert_close(module(*unprobed), Attention()(*unprobed))


class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(8, 16), nn.Linear(8, 16)
        self.q_norm, self.k_norm = (Norm(lambda m, x: m.g * rms(x)) for _ in range(2))

    def forward(self, x, position_embeddings, twist=None):
        q = self.q_norm(self.q(x).unflatten(-1, (2, 8))).transpose(1, 2)
        k = self.k(x).unflatten(-1, (2, 8)).transpose(1, 2)
        with torch.set_grad_enabled(twist != "no gradient"):
            k = self.k_norm(k)
        if twist == "written":
            q.mul_(3)
            k[:, :, 0] = 0
        if twist == "scaled":
            q = 2 * q
        if twist == "no rotation":
            return F.scaled_dot_product_attention(q, k, k) + k.transpose(2, 3).mean()
        rotated = sum(spin(q, k, *position_embeddings))
        return rotated + q[:1] if twist == "read again" else rotated


@pytest.mark.parametrize(
    "twist", [None, "scaled", "no rotation", "read again", "hook", "broadcast tables", "written", "no gradient"]
)
def test_norms_put_off_until_the_rotation_whatever_the_call_does(twist, backend, device):
    torch.manual_seed(0)
    module = Normalising().to(device)
    x, tables = (
        torch.randn(2, 5, 8, device=device),
        torch.randn(2, 2, 1 if twist == "broadcast tables" else 5, 8, device=device),
    )
    if twist == "hook":
        module.k_norm.register_forward_hook(
            lambda module, args, output: output.clone() if torch.is_tensor(output) else 0
        )
    report = assert_unchanged_by_patch(module, x, tuple(tables), twist)
    assert "with q_norm, k_norm" in report.patched[""]
    fused = fw.explain(module, x, tuple(tables), twist).op == "norm_rope"
    assert fused == (twist in (None, "read again"))


def test_other_rotation_is_declined():
    assert "neither" in fw.patch(BackwardsAttention()).skipped[""]
