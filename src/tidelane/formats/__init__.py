"""Users' files into the model."""
