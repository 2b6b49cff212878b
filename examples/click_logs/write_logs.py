"""Writes three days of synthetic clicks. Items with higher numbers get more of them."""

import csv
import random

random.seed(0)
for day, rows in ("monday", 30_000), ("tuesday", 30_000), ("friday", 1000):
    with open(f"{day}.csv", "w", newline="") as file:
        log = csv.writer(file)
        log.writerow(["click", "user", "item"])
        for row in range(rows):
            user = {0: "alice", 1: "bob"}.get(row % 100) or f"user{random.randrange(40_000)}"
            item = random.randrange(200)
            log.writerow([int(random.random() < item / 200), user, f"item{item}"])
