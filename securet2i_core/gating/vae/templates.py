"""A list's templates: what the last block of a protected encoder matches descriptors against."""

from dataclasses import dataclass

from torch import Tensor

CERTAIN_MARGIN = 0.04
"""Closer to a threshold than this, rounding and the descriptor's local features can decide."""


@dataclass(frozen=True)
class Templates:
    """An image is blocked if its descriptor's cosine to any vector exceeds that one's threshold."""

    vectors: Tensor
    """(T, 128) unit vectors."""
    thresholds: Tensor
    """(T,)"""
    entries: Tensor
    """(T,) index in the forbid list of the image that each template stands for. An image's
    templates are consecutive, and those that match it unaltered come first."""

    def match(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        """Return, for (N, 128) descriptors, the (N,) scores and the (N,) closest entries.

        A score is the largest cosine less its threshold, so it is positive for a match."""
        scores, indices = (descriptors @ self.vectors.T - self.thresholds).max(1)
        return scores, self.entries[indices]
