"""What each queue may hold, and whose turn it is."""
