"""KDA and gated-delta layers: their delta rule, convolution and gate, and the documents packed into their input.

In transformers 5.27, KDA is in `kimi_linear`, `bailing_hybrid` and `glm5_next`. The gated delta rule is in
`qwen3_next`, `qwen3_5`, `qwen3_5_moe`, `qwen4`, `qwen4_moe`, `qwen4_exp`, `olmo_hybrid` and `lara_mini`.

A single token goes to the recurrent op. The l2norm runs inside the op. So does KDA's gate, unless its module has a hook
or a wrapper, or is being compiled. Beta's sigmoid and the gated delta rule's gate, which are one number for each head,
stay in the model's code.

A layer is declined unless its functions agree with the ops and two packed documents stay apart in it. So is one with
keys of more than 256 channels or a convolution whose activation is not SiLU, and one that holds its delta rule as an
attribute or calls a GPU-only library directly. A model with a declined layer refuses packed documents.
"""
