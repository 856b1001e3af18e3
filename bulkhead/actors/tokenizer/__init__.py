"""The tokenizer: sole owner of chat templates, text ⇄ tokens, stop strings and parsers."""
