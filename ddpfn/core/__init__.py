"""What every later layer reads: rows, settings, the context and collectives."""
