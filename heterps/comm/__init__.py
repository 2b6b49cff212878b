"""Named tables, as all ranks see them."""
