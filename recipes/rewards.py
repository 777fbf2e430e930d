"""Reward functions for the bundled recipes: each takes prompts and replies, and returns a number for each reply."""

import re


def count_and(prompts, replies):
    return [len(re.findall(r"\band\b", reply.lower())) for reply in replies]
