"""Using a trained agent outside the env that it was trained in."""
