"""Whole decoder layers. `recognition` finds what one is, and `layer` chooses for each call, in this order:

1. `ops.block`'s kernels, as one autograd node on the tokens that count.
2. The layer's own code on those tokens, with its modules fused one by one.
3. Its own code on the padded rows.
"""
