"""Containers for boxes and their fields."""
