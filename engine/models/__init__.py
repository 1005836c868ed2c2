"""One package for each model family, and what they share."""
