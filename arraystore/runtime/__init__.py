"""What every room shares: errors, the memory budget, jobs and threads."""
