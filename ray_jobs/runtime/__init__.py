"""The executor that runs on Ray."""
