"""Scoring and auditing a run."""
