"""Tiny int8 models, and an oracle for them that shares no code with fusewright."""

import copy

import torch

import fusewright as fw
from tests.support.models import tiny

FAMILIES = {
    **{name: (name, {}) for name in "llama qwen2 qwen3 phi3 opt bloom falcon gpt2 mixtral".split()},
    "mistral": ("mistral", {"sliding_window": 6}),
    "gemma2": ("gemma2", {"sliding_window": 6}),
    "opt post-norm": ("opt", {"do_layer_norm_before": False}),
    "falcon two norms": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
}


def text(device="cpu", seed=0, shape=(4, 24)):
    return torch.randint(3, 250, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def floats(family="llama", device="cpu", **overrides):
    """With weights large enough for every layer to matter, and two outlier channels after each norm."""
    model_type, options = FAMILIES.get(family, (family, {}))
    depth = {"num_hidden_layers": 2} if family in FAMILIES else {}
    model = tiny(model_type, **{**depth, **options, **overrides}).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=0.06)
            elif ("norm" in name or "ln_" in name) and name.endswith("weight") and len(parameter) == 64:
                parameter[5], parameter[40] = 6, -5
    return model.to(device)


def pair(family="llama", device="cpu", overrides=None, **options):
    """The float model, its int8 copy, and the report."""
    stock = floats(family, device, **(overrides or {}))
    model = copy.deepcopy(stock)
    return stock, model, fw.quantize(model, [text(device), text(device, 1)], **{"alpha": 0.5, **options})


@torch.no_grad()
def logits(model, ids=None, **options):
    return model(text(model.device, 2) if ids is None else ids, **options).logits.float()


def distances(found, wanted):
    """Relative, for each position."""
    return ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).flatten()


def assert_same_but_for_ties(found, wanted):
    """A value next to a rounding tie may go either way, which moves the positions from there on."""
    apart = distances(found, wanted)
    assert apart.quantile(0.25) < 2e-5 and apart.max() < 0.1, (apart.quantile(0.25), apart.max())


def _rounded(x, activations, scale):
    if activations != "static":
        scale = (x.abs().amax(-1, keepdim=True) if activations == "token" else x.abs().max()).clamp(min=1e-5) / 127
    return (x / scale).round().clamp(-128, 127) * scale


def _experts(ours):
    """On a GPU they run grouped, on float activations."""

    def product(layer, expert, x):
        weight = (layer.weight * layer.weight_scale).view(ours.num_experts, -1, x.shape[-1])[expert]
        return (x if x.is_cuda else _rounded(x, layer.activations, layer.input_scale)) @ weight.T

    def forward(x, chosen, weights):
        result = torch.zeros_like(x)
        for expert in chosen.unique():
            tokens, slots = (chosen == expert).nonzero().T
            gate, up = product(ours.gate_up_proj, expert, x[tokens]).chunk(2, -1)
            inner = torch.nn.functional.silu(gate) * up
            result.index_add_(0, tokens, product(ours.down_proj, expert, inner) * weights[tokens, slots, None])
        return result

    return forward


def simulated(stock, model):
    """transformers' own code on the floats that the integers stand for, with each layer's input rounded."""
    twin, state = copy.deepcopy(stock), model.state_dict()
    for path, module in twin.named_modules():
        if isinstance(
            layer := model.get_submodule(path) if path in dict(model.named_modules()) else None, fw.nn.Int8Linear
        ):
            weight = layer.weight * layer.weight_scale
            state[f"{path}.weight"] = weight if isinstance(module, torch.nn.Linear) else weight.T
            module.register_forward_pre_hook(lambda _, args, o=layer: _rounded(args[0], o.activations, o.input_scale))
        elif type(layer).__name__ == "QuantizedExperts":
            module.forward = _experts(layer)
    twin.load_state_dict(state, strict=False)
    return twin
