"""From YAML and arguments to a `Trainer`. Reading and checking a recipe imports no torch."""
