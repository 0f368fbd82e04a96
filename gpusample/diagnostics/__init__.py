"""Watches loops, ranks and trainers. It only warns or raises, and changes no state."""
