"""What a server does besides answering requests. `wiring.py` starts each of these."""
