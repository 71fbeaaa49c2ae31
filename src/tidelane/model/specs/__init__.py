"""What users declare. Specs are immutable, and hold amounts as integers."""
