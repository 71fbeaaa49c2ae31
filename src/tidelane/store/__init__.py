"""What must survive a restart: the journal, its snapshots, the archive and tokens."""
