"""The vocabulary: specs, records, events, changes and units. It imports no other package."""
