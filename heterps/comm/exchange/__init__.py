"""Moving keys to the ranks that own them, and rows back and forth along the same way."""
