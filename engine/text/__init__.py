"""Text in and out: the tokenizer, chat formats and templates, reply parsers, stop strings and history."""
