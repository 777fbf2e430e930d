"""Bradley-Terry and Elo ratings, and agreement among labellers. Nothing here imports torch."""
