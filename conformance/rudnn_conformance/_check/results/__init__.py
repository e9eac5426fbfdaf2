"""What a check has found: distinct failures, tallies, the report and its JUnit form."""
