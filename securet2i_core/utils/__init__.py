"""Process and file utilities."""
