# Fine-tunes a Hugging Face causal language model on a text or JSON Lines file. Needs the extra "text".
#
#   lean-trainer run causal_lm data.path=notes.txt model.name=distilbert/distilgpt2 budget=12GB
version: 1

model:
  _target_: lean_trainer.builders.causal_lm
  name: distilbert/distilgpt2  # On the Hub, or a folder.

data:
  _target_: lean_trainer.builders.text_data
  path: ???
  field: text  # Of each record in JSON Lines. A list, such as [prompt, completion], joins several.
  tokenizer: ${model.name}
  length: null  # Tokens in a row: 512, or fewer if the model takes no more.
  batch_size: 8
  validation: 0.05  # A fraction, or another file.

budget: null  # What is free. Or 12GB, or 80%.
optimizer:
  name: adamw
  weight_decay: 0.01
lr: 5e-5
scheduler:
  name: cosine
  warmup: 0.05
clip_norm: 1.0
epochs: 1

output: runs/causal_lm
callbacks:  # To go on from the last checkpoint, add resume=true.
  - name: save_checkpoints
    folder: ${output}
    every: 500
