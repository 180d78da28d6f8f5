"""From a config to objects: what the recipes share, and a file for each agent."""
