"""Entities, substitute names and twins: the one place that builds and filters them."""
