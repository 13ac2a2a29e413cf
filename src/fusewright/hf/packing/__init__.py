"""Keeps the documents of a packed batch apart in every layer of a stack, or refuses the batch.

The first of these that the model is given marks the documents, in a batch of any size. One begins:

- with `cu_seq_lens_q`, at each boundary, counted over the rows laid end to end with their padding, and with each row;
- with `seq_idx`, where the index changes;
- with `position_ids`, where the position is the row's lowest again, on every axis, not counting the padding of a 2-D
  mask. Without a mask, also wherever it falls. They are not read once a cache holds tokens.

The other marks are made from it, which waits for the device. Without `position_ids`, positions start at 0 in each
document. In the first packed call, `trial` finds out whether the stack keeps documents apart.

- Softmax attention does under any of transformers' implementations. Flash attention needs any padding to come last.
- Mamba, RWKV and other recurrences, positions that ignore `position_ids` as in BART, and cross-attention raise
  `PatchError`, or transformers' own error where a kernel library would be needed. So does a call that a delta rule
  cannot take, such as speculative decoding.
- A 4-D mask of the user's own decides alone in attention.
- Images in Gemma 3 need an `attention_mask`. Without one, its own code misplaces those of later documents.
- A rule that depends on the row's length follows the row, as in the stock model: Llama 4's temperature past
  `floor_scale`, a top-k over more keys than it keeps, or dynamic rotary scaling. No document sees another.
- With a cache that holds tokens, as in prefix tuning, only delta-rule layers keep documents apart, by `cu_seq_lens_q`
  or `seq_idx`. A row's first document continues the cache, which is left with the state of the last document and the
  row's last few inputs.

Under `torch.compile` of the whole model, and in a CUDA graph, nothing waits, and a refusal is a device-side assertion.
There, with `seq_idx` or `position_ids`, a delta rule begins a document with a decay of exp(-30) and its convolution is
masked in plain PyTorch, so NaN in one document can reach the next. The same goes for a batch whose documents average
under about 32 tokens. Under `torch.export`, packing is left to the model's own code.
"""
