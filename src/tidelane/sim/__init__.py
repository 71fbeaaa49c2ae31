"""The virtual shell: the real core, on a clock, hardware and traffic that are made up."""
