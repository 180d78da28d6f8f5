"""The images and animations that a run leaves."""
