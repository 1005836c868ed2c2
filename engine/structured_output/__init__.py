"""Grammars that bind a reply, and the rules for its thoughts and tool calls."""
