# The encoder of Stable Diffusion 1.x: securet2i run stable_diffusion forbid=F permit=P
backbone: stabilityai/sd-vae-ft-mse
