"""What the commands do with checkpoints, with no model. `import heterps` loads none of it."""
