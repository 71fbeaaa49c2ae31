"""The records, and the indexes that follow from them."""
