"""Recipes: an operation's host code, run once on placeholders and then replayed as a few lines of generated Python.

docs/host-time.md explains them, and has the rules that host code must keep.
"""
