"""The gate in a VAE encoder: its fitted parts, its templates, and their injection."""
