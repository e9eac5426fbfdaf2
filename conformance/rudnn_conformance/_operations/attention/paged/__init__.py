"""The suite for `rudnn.paged_attention`: paged caches."""
