"""What a satellite scene needs beyond a plain image: places, land, the sea's level and a pixel size."""
