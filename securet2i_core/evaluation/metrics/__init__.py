"""The paper's scores for sets of images: features, then scores, then WAN."""
