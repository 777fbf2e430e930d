"""Records, readers, splits and chat encoding. Nothing here imports torch."""
