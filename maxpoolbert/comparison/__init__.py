"""Paired runs over a grid of tasks, heads and seeds, and a verdict on their differences."""
