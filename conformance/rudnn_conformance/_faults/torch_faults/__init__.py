"""Wrong torch functions. Each operation has one sound function with named sites, and a fault changes one site."""
