"""Preset configs, which `securet2i run NAME` finds by name."""
