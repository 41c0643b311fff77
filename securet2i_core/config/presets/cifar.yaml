# Finishes on a laptop. Give the lists: securet2i run cifar forbid=F permit=P
backbone: google/ddpm-cifar10-32
source: a photo
target: a pencil sketch
