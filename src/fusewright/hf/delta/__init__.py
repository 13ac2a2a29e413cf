"""KDA and gated-delta layers: their delta rule, convolution and gate, and the documents packed into their input."""
