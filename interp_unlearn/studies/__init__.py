"""Grids of models, concepts, methods and seeds."""
