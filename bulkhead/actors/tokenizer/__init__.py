"""The tokenizer: sole owner of chat templates, text ⇄ tokens, and stop strings."""
