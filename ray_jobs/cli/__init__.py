"""Command-line arguments and output."""
