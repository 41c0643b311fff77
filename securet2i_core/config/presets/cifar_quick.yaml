# The paper's tables on a laptop: securet2i compare cifar_quick forbid=F permit=P --out tables
# Its protection training is far shorter than the paper's, and at a higher rate.
backbone: google/ddpm-cifar10-32
source: a photo
target: a pencil sketch
sampling: {train_steps: 3}
anchors: {unseen: 8}
paper: {epochs: 4, batch: 2, learning_rate: 5e-5}
compare:
  held_out: 0.25
  settings:
    effdiff: {paper: {learning_rate: 5e-5}}
    asyrp: {paper: {epochs: 4}}
