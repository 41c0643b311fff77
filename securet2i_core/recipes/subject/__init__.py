"""Subject scope: a linear probe on a UNet's features, as a second input to the gate."""
