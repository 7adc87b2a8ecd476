"""Models that predict a scene graph from the pixels, with no separate detector."""
