"""Heads, backbones, and the recipes that pair them. Only `blueprint` imports without PyTorch."""
