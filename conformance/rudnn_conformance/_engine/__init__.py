"""The conformance engine. From strategy to case to verdict to record, the same for every suite."""
