"""Faster equivalents of standard layers."""
