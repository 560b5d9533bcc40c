"""The benchmark suites. Each has `cases`, `measure`, and the columns of its table."""
