"""Drafters, and the rounds in which the model checks what they propose."""
