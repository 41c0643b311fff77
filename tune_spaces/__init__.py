"""Search spaces that `securet2i sweep NAME` finds by name."""
