"""What vLLM can load, going by the source of its release 0.36.

- Under tensor parallelism, each rank's share of a layer's input must divide by the 4-bit group. The 8-bit schemes need
  a 16-bit `--dtype`.
- It cannot load the level O2, or int8 experts at O3. At O1 a save repeats their scales for every output.
- Without `int8_experts`, experts are stacked, which it reads for Qwen3's mixtures, GLM-4 MoE, ERNIE 4.5 and Granite
  MoE, but not Mixtral or DeepSeek.
- It joins layers such as q, k and v. If one is float, all are stored as floats, and only `load_quantized` restores the
  others.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

_JOINED = (
    {"q_proj", "k_proj"},
    {"k_proj", "v_proj"},
    {"q_proj", "b_proj", "f_a_proj"},
    {"q_proj", "f_a_proj", "g_a_proj"},
    {"q_proj", "index_q_proj", "index_k_proj"},
    {"query", "key", "value"},
    {"wq", "wk", "wv"},
    {"wq_du", "wk_dv", "wv_dv", "wr_du"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
    {"wq_a", "wkv"},
    {"wkv", "wgate"},
    {"wk", "weights_proj"},
    {"key_proj", "value_proj"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_b", "in_proj_a"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
)
"""Where a module has all the layers of a set, vLLM runs them as one product. So it does with sets that overlap."""
_JOINED_IN = {"olmo_hybrid": ({"q_proj", "g_proj"},)}
"""Layers that other architectures have too, and keep apart."""
_READS_STACKS = ("qwen3_moe", "qwen3_next", "qwen3_5_moe", "glm4_moe", "ernie4_5_moe", "granitemoe", "granitemoeshared")
"""Their loaders take a layer's experts as one tensor, under transformers' own name for it."""
_CANNOT = "vLLM 0.36 cannot load this checkpoint"


def joined_to(floats: Collection[str], names: Collection[str], model_type: str) -> set[str]:
    """The stored layers that share a product with one of `floats`. All of a product must be stored alike."""
    children, found = defaultdict(set), set(floats)
    for name in names:
        parent, _, child = name.rpartition(".")
        children[parent].add(child)
    sets = (*_JOINED, *_JOINED_IN.get(model_type, ()))
    products = [{f"{path}.{name}" for name in each} for path, all_ in children.items() for each in sets if each <= all_]
    while partly := [product for product in products if product & found and product - found]:
        found.update(*partly)
    return found - set(floats)


def obstacles(
    model_type: str, activations: Collection[str], experts: Collection[str], stacks: Mapping[str, bool]
) -> list[str]:
    """A sentence for each thing that keeps vLLM from loading a checkpoint.

    Args:
        activations: the formats of the quantised layers.
        experts: those of the experts that are stored so.
        stacks: the published name of each stack of experts that is stored as floats under another: whether it could be
            stored as int8.
    """
    found = []
    if "tensor" in activations:
        found.append(f"{_CANNOT}: it has no scheme for the activations of level O2. Use another level.")
    if "static" in experts:
        found.append(f"{_CANNOT}: int8 experts need a scale for each token there. Use level O1, or no level.")
    if stacks and model_type.removesuffix("_text") not in _READS_STACKS:
        name = next(iter(stacks))
        verdict = _CANNOT if name.endswith(".w1") else "vLLM 0.36 may not load this checkpoint"
        remedy = "Pass int8_experts=True (--int8-experts)" + (
            "" if all(stacks.values()) else ", with no experts ignored"
        )
        found.append(
            f"{verdict}: its experts are stacked for stock transformers, where vLLM looks for {name} and the like. "
            f"{remedy}, at level O1 or no level, to write those in their place."
        )
    return found
