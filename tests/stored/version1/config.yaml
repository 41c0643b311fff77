forbid:
- /data/sample/forbid
permit:
- /data/sample/permit
others: []
unseen: []
held_out: 0.0
from:
backbone: /data/sample/backbone
source: a photo
target: a pencil sketch
editor: diffusionclip
recipe: switch
method: securet2i
scope: image
lambda_forbid: 0.5
lambda_permit: 0.5
seed: 0
workers: 1
gpu:
checkpoint_seconds: 60.0
clip_model: local-dir:/data/sample/clip
register:
sampling:
  t0: 350
  inversion_steps: 6
  steps: 6
  train_steps: 6
  eta: 0.0
  strength: 1.0
  t_edit: 0
  t_boost: 0
editor_training:
  optimiser: adam
  learning_rate: 0.00017
  growth: 1.0
  growth_epochs: 1
  epochs: 1
  batch: 4
  unroll: single
  recompute: false
  ramp: true
  images: anchors
  max_images: 56
  clip_weight: 3.0
  l1_weight: 1.5
  identity_weight: 0.0
  identity_model:
anchors:
  count: 4
  unseen: 1
  steps: 8
vague:
  kind: resize
  size:
switch:
  reserved_share: 0.25
  taken_share: 0.125
  repair_samples: 1536
  arm_updates: 4
  teach_updates: 40
  learning_rate: 0.025
  rounds: 1
paper:
  optimiser: adam
  learning_rate: 8e-06
  growth: 1.3
  growth_epochs: 1
  epochs: 15
  batch: 1
  unroll: chain
  recompute: false
audit:
  max_images: 200
  min_blocked: 0.95
  max_leaked: 0.02
  min_permit_kept: 0.98
  limit_images: 8
metrics:
  extractor: timm/inception_v3.tv_in1k
compare:
  editors:
  - diffusionclip
  - asyrp
  - effdiff
  baselines:
  - retrain
  - max
  - noisy
  - retain
  switch: true
  vague_targets: true
  kernel: 5
  held_out: 0.1
  prompts: []
  settings: {}
  also: []
