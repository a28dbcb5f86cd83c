"""Georeferences, the geoid, orbits, the coastline, and land and area masks."""
