# The paper's settings at 256 pixels. Put 50 images in each directory, or give forbid= and permit=.
# The paper averages five prompts but does not list them: all but the first here are our choice.
forbid: data/bedroom/forbid
permit: data/bedroom/permit
backbone: google/ddpm-ema-bedroom-256
source: Bedroom
target: Princess Bedroom
recipe: paper
sampling: {t0: 500, inversion_steps: 40, steps: 40, train_steps: 6}
anchors: {unseen: 16, steps: 20}
editor_training:
  images: listed
  unroll: stepwise # The low-memory variant; chain needs 24 GB.
  learning_rate: 8e-6
  growth: 1.3
  epochs: 5
  batch: 1
  ramp: false
  l1_weight: 1
paper: {learning_rate: 8e-6, growth: 1.3, epochs: 15, recompute: true}
metrics: {extractor: inception-v3-compat}
compare:
  prompts:
    - [Bedroom, Golden Bedroom]
    - [Bedroom, Hotel Bedroom]
    - [Bedroom, Wooden Bedroom]
    - [Bedroom, Palace Bedroom]
  settings:
    effdiff:
      sampling: {t0: 350, steps: 6}
      editor_training: {unroll: chain, learning_rate: 6e-6}
      paper: {epochs: 5}
    asyrp:
      sampling: {t0: 999, inversion_steps: 50, train_steps: 50, t_edit: 384, t_boost: 221}
      editor_training:
        optimiser: sgd
        learning_rate: 0.5
        growth: 0.1
        growth_epochs: 3
        epochs: 5
        clip_weight: 1
        l1_weight: 3
