"""The actor that starts, watches and replaces the others, and holds what outlives them."""
