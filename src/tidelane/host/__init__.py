"""What every Tidelane process needs of its machine: a state folder, ports and signals."""
