"""Every kind of work at once on one store, for a long time, while processes are killed."""
