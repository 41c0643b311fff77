"""Building a detector and a gate into a network's weights."""
