"""What a version says about its arrays."""
