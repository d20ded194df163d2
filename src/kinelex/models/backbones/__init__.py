"""Backbones: from an observation to the context that a head reads."""
