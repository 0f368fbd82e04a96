"""Arguments, seeds and text. Nothing here knows of the rest of the package."""
