"""Which device works, and how data gets to it and back. Nothing here knows of orders."""
