"""Protecting a latent editor through its VAE encoder, and verifying the result."""
