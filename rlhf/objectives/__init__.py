"""Pure tensor maths. Shapes: B replies, T reply tokens, N tokens of a flat batch, W wins."""
