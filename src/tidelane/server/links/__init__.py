"""The server's connections to agents and gateways."""
