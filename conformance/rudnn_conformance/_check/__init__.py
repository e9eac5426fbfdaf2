"""A whole check: drawing cases, shrinking failures, telling them apart, and replaying them."""
