# Altered copies blocked against unlisted images kept, on Stable Diffusion's VAE:
# securet2i sweep vae forbid=F permit=P unseen=U --out sweep
base: stable_diffusion
trials: 16
search:
  lambda_forbid: {loguniform: [0.1, 20]}
  lambda_permit: {loguniform: [0.1, 2]}
  vae.learning_rate: {choice: [0.01, 0.02]}
  vague.size: {choice: [16, 32]}
