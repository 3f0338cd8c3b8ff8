"""Several processes that train one model: their messages, their data, their gradients and their plan."""
