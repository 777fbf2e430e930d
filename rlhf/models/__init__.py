"""Finding, loading and saving models, their adapters and their tokenizers."""
