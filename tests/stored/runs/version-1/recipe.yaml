# The resolved recipe of a run. Its paths and modules are found from the folder that it was started in.
version: 1
seed: 0
model:
  _target_: lean_trainer.builders.byte_lm
  width: 32
  depth: 2
  length: 16
data:
  _target_: lean_trainer.builders.byte_data
  path: text.txt
  length: 16
  batch_size: 8
budget: 20MB
device: cpu
lr: 0.003
steps: 2
strategies:
- checkpointing
- microbatch
output: run
optimizer:
  name: adamw
  weight_decay: 0.1
scheduler: cosine
