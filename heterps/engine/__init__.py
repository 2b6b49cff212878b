"""What lies between the public objects and the table groups: the way of a lookup and of a step."""
