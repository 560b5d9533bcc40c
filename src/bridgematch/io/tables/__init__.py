"""Read and write CSV, Parquet and array files."""
