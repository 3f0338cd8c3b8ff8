# A small byte-level language model on the CPU, in a third of a plain loop's memory. Needs no download.
#
#   lean-trainer run quickstart
#
# It learns the source of Python's standard library, and writes nothing unless you add output=FOLDER.
version: 1

model:
  _target_: lean_trainer.builders.byte_lm
  width: 64
  depth: 4
  length: ${data.length}

data:
  _target_: lean_trainer.builders.byte_data
  path: null  # A text file of your own.
  length: 96
  batch_size: 32

budget: 20MB
device: cpu  # A GPU's context alone is larger than this budget.
lr: 3e-3
steps: 60
