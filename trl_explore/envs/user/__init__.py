"""The door through which a user's env enters: all conversion and checking is here."""
