"""The copy descriptor that recognizes listed images: its network, file and training."""
