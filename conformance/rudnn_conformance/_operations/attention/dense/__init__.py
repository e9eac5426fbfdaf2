"""Attention on dense tensors: any function with torch's signature, and `rudnn.attention`."""
