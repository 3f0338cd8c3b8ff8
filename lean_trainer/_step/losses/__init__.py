"""How losses add up over microbatches, batches and ranks."""
