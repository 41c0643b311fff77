"""The pixel UNet gate: a detector and steering vectors, written into reserved channels.

The detector scores a thumbnail of the UNet's input. A gate thresholds the score to 0 or 1, and
scales steering vectors that make the decoder predict the blur target. See docs/architecture.md."""
