"""Checkpoints, LoRA, both TransformerLens classes, hook names and the unembedding."""
