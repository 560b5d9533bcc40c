"""Error-accumulation studies and benchmark suites."""
