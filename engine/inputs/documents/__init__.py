"""Reads PDFs, Word files and text files."""
