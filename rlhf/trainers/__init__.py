"""The stages. Each file reads as its algorithm; the engine does the rest."""
