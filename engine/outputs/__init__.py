"""From tokens to events: the detokenizer, reasoning and tool parsers, and stop rules."""
