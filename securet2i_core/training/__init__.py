"""The training loop and the executor interface."""
