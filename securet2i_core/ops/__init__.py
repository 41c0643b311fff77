"""Tensor functions that need no model."""
