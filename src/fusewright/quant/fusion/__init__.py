"""The fused steps of an int8 model. They are recipes, as `patch`'s are, so the model's own code still runs."""
