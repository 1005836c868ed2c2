"""Speed and memory measurements. docs/performance.md gives the method; `python -m benchmarks --help` the options."""
