"""The torch `Sampler` facade: epochs, ranks and state in one base, and subclasses that only choose an order."""
