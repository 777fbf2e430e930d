"""Running models: the packed layout, the sampler, the optimiser step and a stage's folder.

Shapes: N positions read, S tokens of a packed row, V vocabulary, E hidden size, H key heads, G query heads to each,
D head size, P prompts, K samples of each, L prompt tokens, B replies, T reply tokens.
"""
