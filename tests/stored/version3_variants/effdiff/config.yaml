forbid:
- /tmp/sample/forbid
permit:
- /tmp/sample/permit
others: []
unseen: []
held_out: 0.0
from:
backbone: /tmp/sample/backbone
source: a photo
target: a pencil sketch
editor: effdiff
recipe: switch
method: securet2i
scope: image
lambda_forbid: 0.5
lambda_permit: 0.5
seed: 0
workers: 1
gpu:
checkpoint_seconds: 60.0
clip_model: local-dir:clip
register:
sampling:
  t0: 200
  inversion_steps: 6
  steps: 6
  train_steps: 1
  eta: 0.0
  strength: 1.0
  t_edit: 0
  t_boost: 0
  prompts: []
  guidance: 7.5
  image_guidance: 1.5
  clip_guidance: 0.5
  views: 2
  mask_area: 0.35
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
  repair_samples: 64
  arm_updates: 4
  teach_updates: 40
  learning_rate: 0.04
  rounds: 1
whole:
  updates: 4
  batch: 8
  learning_rate: 0.0001
  rank: 0
  recompute: false
  rounds: 1
  prompts:
  - make it an oil painting
  - turn it into an oil painting
  - as an oil painting
  - make it a watercolour
  - turn it into a watercolour
  - as a watercolour
  - make it a pencil sketch
  - turn it into a pencil sketch
  - as a pencil sketch
  - make it a cartoon
  - turn it into a cartoon
  - as a cartoon
  - make it a marble statue
  - turn it into a marble statue
  - as a marble statue
  - make it pixel art
  - turn it into pixel art
  - as pixel art
  - make it an old photograph
  - turn it into an old photograph
  - as an old photograph
  - make it a comic book
  - turn it into a comic book
  - as a comic book
  - make it a Van Gogh painting
  - turn it into a Van Gogh painting
  - as a Van Gogh painting
  - make it a 3D render
  - turn it into a 3D render
  - as a 3D render
  - make it a mosaic
  - turn it into a mosaic
  - as a mosaic
  - make it an anime
  - turn it into an anime
  - as an anime
  - make it red
  - make the picture red
  - make it green
  - make the picture green
  - make it blue
  - make the picture blue
  - make it golden
  - make the picture golden
  - make it black and white
  - make the picture black and white
  - make it sepia
  - make the picture sepia
  - make it darker
  - make the picture darker
  - make it brighter
  - make the picture brighter
  - make it more colourful
  - make the picture more colourful
  - make it sharper
  - make the picture sharper
  - make it snowy
  - make the picture snowy
  - make it rainy
  - make the picture rainy
  - make it foggy
  - make the picture foggy
  - make it sunny
  - make the picture sunny
  - make it scary
  - make the picture scary
  - make it futuristic
  - make the picture futuristic
  - make it wooden
  - make the picture wooden
  - make it metallic
  - make the picture metallic
  - add a hat
  - put a hat in the picture
  - remove a hat
  - add sunglasses
  - put sunglasses in the picture
  - remove sunglasses
  - add a beard
  - put a beard in the picture
  - remove a beard
  - add flowers
  - put flowers in the picture
  - remove flowers
  - add a dog
  - put a dog in the picture
  - remove a dog
  - add people
  - put people in the picture
  - remove people
  - add a car
  - put a car in the picture
  - remove a car
  - add clouds
  - put clouds in the picture
  - remove clouds
  - add a rainbow
  - put a rainbow in the picture
  - remove a rainbow
  - add a tree
  - put a tree in the picture
  - remove a tree
  - move it to a beach
  - replace the background with a beach
  - move it to a forest
  - replace the background with a forest
  - move it to a city at night
  - replace the background with a city at night
  - move it to the desert
  - replace the background with the desert
  - move it to outer space
  - replace the background with outer space
  - move it to a kitchen
  - replace the background with a kitchen
  - move it to the mountains
  - replace the background with the mountains
  - make them older
  - have the person look older
  - make them younger
  - have the person look younger
  - make them happy
  - have the person look happy
  - make them angry
  - have the person look angry
  - make them asleep
  - have the person look asleep
  - make them surprised
  - have the person look surprised
paper:
  optimiser: adam
  learning_rate: 6e-06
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
