# Trains a classifier on a T5 encoder, from a CSV file of texts and labels. Needs the extra "text".
#
#   lean-trainer run t5_classifier data.path=reviews.csv model.name=google/flan-t5-xl budget=12GB
version: 1

model:
  _target_: lean_trainer.builders.text_classifier
  name: google/flan-t5-small  # On the Hub, or a folder. BERT, RoBERTa, Llama and others work too.
  classes: {_from_: data.classes}

data:
  _target_: lean_trainer.builders.table_data
  path: ???
  text_column: text
  label_column: label
  tokenizer: ${model.name}
  length: null  # Tokens kept of a text: 512, or fewer if the model takes no more.
  batch_size: 16
  validation: 0.1  # A fraction, or another file.

budget: null  # What is free. Or 12GB, or 80%.
optimizer:
  name: adamw
  weight_decay: 0.01
lr: 3e-4
scheduler:
  name: linear
  warmup: 0.05
clip_norm: 1.0
epochs: 3
metrics: [accuracy]

output: runs/t5_classifier
callbacks:  # To go on from the last checkpoint, add resume=true.
  - name: save_checkpoints
    folder: ${output}
    every: 500
