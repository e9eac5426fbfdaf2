"""Exact models of rudnn's operations and components, with derived error bounds."""
