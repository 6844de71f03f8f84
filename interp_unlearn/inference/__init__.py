"""Batching, the prefix KV cache, activation capture, scoring, generation and interventions."""
