"""Running models: sequence packing, attention, log-probabilities, the KV cache, distribution and the optimiser step.

Shapes: N output positions, S tokens in a packed row, V vocabulary, E hidden size, H key-value heads, G query heads per
key-value head, D head size, P prompts, K samples per prompt, L prompt tokens, B replies, T reply tokens.
"""
