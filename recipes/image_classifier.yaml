# Fine-tunes an image classifier on a folder with a subfolder for each class. Needs the extra "images".
#
#   lean-trainer run image_classifier data.path=photos budget=6GB
version: 1

model:
  _target_: lean_trainer.builders.image_classifier
  name: microsoft/resnet-50  # On the Hub, or a folder.
  classes: {_from_: data.classes}

data:
  _target_: lean_trainer.builders.image_data
  path: ???
  processor: ${model.name}
  batch_size: 32
  validation: 0.1  # A fraction, or another folder.
  workers: 0  # Processes that decode images. A GPU needs several to stay busy.

budget: null  # What is free. Or 12GB, or 80%.
optimizer:
  name: adamw
  weight_decay: 0.01
lr: 2e-4
scheduler:
  name: cosine
  warmup: 0.05
clip_norm: 1.0
epochs: 3
metrics: [accuracy]

output: runs/image_classifier
callbacks:  # To go on from the last checkpoint, add resume=true.
  - name: save_checkpoints
    folder: ${output}
    every: 500
