"""Who is calling, what they may do and how often, and the record of what they did."""
