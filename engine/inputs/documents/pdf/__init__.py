"""Reads a PDF. The server runs script.py in a child process and never imports it, since PDFium is not thread-safe.

These modules import only each other and nothing else of the engine, which keeps the child's start short.
"""
