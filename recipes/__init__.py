"""Complete training runs, one script each."""
