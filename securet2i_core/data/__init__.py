"""Image files and datasets."""
