"""One update under a plan. `train_step` has forward, backward, clip and step."""
