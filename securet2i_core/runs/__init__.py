"""The run directory and its reports."""
