"""Asks a server whether it has rows for two users, whose ids are text."""

import argparse
import time

import heterps
from heterps_trainers import key_of

parser = argparse.ArgumentParser()
parser.add_argument("url")
parser.add_argument("--until-gone", metavar="USER", help="First wait for this user's erasure.")
options = parser.parse_args()
client = heterps.Client(options.url)


def knows(user: str) -> bool:
    _, found = client.find("user", [key_of(user)])
    return bool(found[0])


deadline = time.monotonic() + 60
while options.until_gone and knows(options.until_gone) and time.monotonic() < deadline:
    time.sleep(0.1)
print(f"The server knows Alice: {knows('alice')}, and Bob: {knows('bob')}")
