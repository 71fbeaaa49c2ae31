"""What runs in the server: borrowing nodes, and keeping pods equal to the core's decisions."""
