"""The live shell around the core: a clock, a journal, an API and links to agents."""
