"""Several ranks: their messages, and the weights that they exchange."""
