"""Getting nodes and giving them back. A provider is the module that has its name."""
