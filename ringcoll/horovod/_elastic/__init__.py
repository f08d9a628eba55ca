"""Elastic jobs, without torch: the launcher keeps the commits, and starts the ranks again."""
