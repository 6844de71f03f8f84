"""Data and functions that several test modules use."""
