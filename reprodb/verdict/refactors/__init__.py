"""Pairing two models whose tensors have other names or shapes, and what comes of it."""
