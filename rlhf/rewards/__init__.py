"""Where a score comes from: a reward model or classifier, a function, or a weighted sum of them."""
