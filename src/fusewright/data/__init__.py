"""Reading data files as texts and conversations, and the tokenised, packed corpus that `train` makes of them."""
