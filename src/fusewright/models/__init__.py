"""A K3-style hybrid of Kimi Delta Attention and latent attention, as a transformers model. See docs/model.md.

Kimi K3's headline sizes are Moonshot's, and its finer details are those on which third-party ports agree.

| Part       | Published                                                        | Our choice                        |
| ---------- | ---------------------------------------------------------------- | --------------------------------- |
| Layers     | Pre-norm. Three KDA layers to each MLA layer; the last is MLA.   | Every size. Tied embeddings.      |
| KDA        | Heads of 128, short convolutions, the gate bounded at -5, and a  | No bias in that gate.             |
|            | full-rank output gate.                                           |                                   |
| MLA        | No positional encoding. A normalised query bottleneck, a latent  | Smaller ranks than K3's 1536 and  |
|            | for keys and values, 64 key features shared by all heads, and a  | 512.                              |
|            | sigmoid output gate.                                             |                                   |
| Attention  | Each sublayer and the final norm read a softmax-weighted sum of  | Blocks of 4 layers, where K3 has  |
| residuals  | the embedding, each finished block's summed outputs, and the     | 12. Queries start at zero, as in  |
|            | current block's sum.                                             | FLA.                              |
| Activation | SiTU-GLU.                                                        |                                   |
| Experts    | The first layer is dense. Routed experts work at a latent width  | A dense model is the default. The |
|            | and are normalised; the router and shared experts see the full   | rule that moves the bias.         |
|            | width. Top-k of sigmoid scores plus a bias, weighted by the      |                                   |
|            | scores alone.                                                    |                                   |
| Training   |                                                                  | Normal weights of deviation 0.02, |
|            |                                                                  | and the whole recipe.             |

The classes load on first use, because transformers takes seconds to import.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusewright.models.config import KdaHybridConfig
    from fusewright.models.hybrid import KdaHybridForCausalLM, KdaHybridModel

__all__ = ["KdaHybridConfig", "KdaHybridForCausalLM", "KdaHybridModel", "register"]


def register() -> None:
    """Lets `AutoConfig`, `AutoModel` and `AutoModelForCausalLM` load the hybrid. Using one of its classes does too."""
    importlib.import_module("fusewright.models.hybrid")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fusewright.models' has no attribute {name!r}")
    return getattr(importlib.import_module("fusewright.models.hybrid"), name)
