"""Loading and inspecting networks."""
