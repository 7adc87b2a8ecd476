"""An implementation of the multiscale temporal model of Sezgin and Davis (2007)."""
