"""Streaming parsers of reasoning and tool calls, one file for each syntax."""
