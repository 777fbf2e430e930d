"""The stages. Each trainer's file reads like its algorithm."""
