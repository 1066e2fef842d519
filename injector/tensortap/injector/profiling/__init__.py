"""Where a worker's time and memory go, and where it is when it stands still. No framework is imported here."""
