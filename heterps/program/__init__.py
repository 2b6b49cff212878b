"""A model's forward as data: traced by a save, stored in the checkpoint, and run by the server."""
