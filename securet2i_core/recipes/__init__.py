"""Recipes that train and verify a protection."""
