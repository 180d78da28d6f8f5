"""Keys and tuned values that several recipes have, and how a key is declared."""
