"""DreamerV3's networks."""
