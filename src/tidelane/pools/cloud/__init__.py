"""What all clouds share. A cloud adds a `CloudClient` with the calls of its SDK."""
