"""The suite for `rudnn.varlen_attention`: packed sequences."""
