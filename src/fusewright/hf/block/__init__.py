"""Whole decoder layers. `recognition` finds what one is, and `layer` chooses for each call, in this order:

1. `ops.block`'s kernels, as one autograd node on the tokens that count.
2. The layer's own code on those tokens, with its modules fused one by one.
3. Its own code on the padded rows.

The kernels take a GPU and bfloat16 or float16 products; in evaluation without gradients, from 256 tokens.

- LoRA joins the products, with any rank and targets, rsLoRA and dropout, whose mask is drawn again and never stored.
  Float32 adapters and, under autocast, float32 weights are cast as needed and get float32 gradients.
  Dropout follows `torch.manual_seed`, but draws other masks than PyTorch.
- With `fusewright_glu_cuda`, a bfloat16 MLP without adapters has its activation inside its products from 1024 tokens.
  In FP8 the weights' gradients are native products too.
- An NF4 or FP4 weight is expanded just before its product, and no float copy lasts.
- A block keeps each half's input, q, k, v, attention's result, gate and up. Under checkpointing, reentrant or not, it
  keeps its input and LoRA's thin products, and makes the rest again in its backward pass, but for the last product.
  In FP8 it keeps each half's rounded norm for its input, and the rounded activation and its slopes for gate and up.

They refuse a call with any of these, and `explain` says which:

- DoRA or another variant of LoRA, several active adapters, or another kind of quantised weight;
- a hook on a child, which ZeRO-3 puts on all; selective checkpointing, or another dispatch mode;
- a cache that holds tokens, or a registered backend;
- gaps in a query's keys, from the user's own mask or from padding amid a row that is computed.

A layer is no block if it has parallel branches (Phi 2, Cohere), gated attention, attention dropout or an attention
function that is left alone, or if `patch` was told to leave out its norms, rotation, attention or MLP.

Padding on either side is left out if all layers are blocks and `stack.Call.scored` knows which positions the loss
reads. One that has a label, or predicts one, always stays. A router that draws random numbers draws them for the
remaining tokens.

A step within the limits in `small_steps` is replayed from CUDA graphs. Its tokens are rounded up to a multiple of 128,
or above 1024 to one of four sizes an octave, and a rare size uses a larger one's graphs. Inputs are copied in and
results out, so the graphs share one layer's working memory, which PyTorch cannot lend to other tensors. Those that
keep every layer's activations do so until a training step has another shape. A graph serves only the weights'
addresses and the settings that it was recorded with; switching adapters off and on, as DPO does, keeps both sets. None
is used off the main thread or the default stream, in deterministic mode, inside the user's own capture, or under hooks
on saved tensors.
"""
