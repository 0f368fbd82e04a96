"""Where a run is: its plan, its iterations, its ranks and its saved state."""
