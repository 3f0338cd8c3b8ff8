"""The default objective, and how the losses of several batches or pieces add up to one."""
