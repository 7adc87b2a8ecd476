"""Published heads and baselines, which use only the public names of `sgg`."""
