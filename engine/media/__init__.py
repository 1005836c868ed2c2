"""Sources to files, and files to pixels and samples. Nothing here knows a model."""
