"""The suite for `rudnn.ring_attention`, whose ranks are threads of this process."""
