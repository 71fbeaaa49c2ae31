"""A whole tide on this machine, through the real server, gateway and agent."""
