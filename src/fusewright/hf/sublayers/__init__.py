"""Fuses a layer's norms and residual adds into the attention and the MLP between them.

Every module still runs its own code. Placeholders carry the work that is put off from one module to the next, and any
use of one that was not foreseen computes it as the stock model would.
"""
