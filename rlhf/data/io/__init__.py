"""File formats: text, JSON, CSV, xlsx, Parquet and the Arrow cache."""
