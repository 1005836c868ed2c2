"""Speed and memory measurements. docs/development/benchmarks.md gives the method and the options."""
