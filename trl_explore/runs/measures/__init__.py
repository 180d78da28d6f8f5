"""What a run measures besides returns and losses. None of it changes what is learned."""
