"""One file for each architecture. Module names follow the checkpoints'."""
