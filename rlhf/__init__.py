"""Supervised fine-tuning, a Bradley-Terry reward model and PPO."""
