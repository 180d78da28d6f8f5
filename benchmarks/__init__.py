"""Speed and learning measurements. Run them from the checkout's root."""
