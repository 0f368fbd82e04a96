"""Documents packed into sequences. An item is an array with a row (document, start, stop) for each span."""
