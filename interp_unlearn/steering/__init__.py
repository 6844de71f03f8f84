"""Anonymized Activation Steering (Seyitoğlu et al., 2024): vectors, injection, and scoring the answers."""
