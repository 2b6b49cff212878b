"""Changes to JSON that leave it JSON, and so reach the code behind a parser."""

import contextlib
import json

from fuzzing import mutate_bytes

NUMBERS = [0, 1, 2, 3, -1, 4097, 2**28, 2**31, 2**63 - 1, 2**63, 2**64, 10**400, 0.5, 3e38, 1e300]
OTHERS = [None, True, False, "", "a", "\ud800", [], {}, [[]], [0, 2**40]]


def _places(value):
    """Each container within it, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _is_nested(value):
    return isinstance(value, str) and value.startswith('{"')


def _mutated(text, random, words):
    places = list(_places(root := [json.loads(text)]))
    # A string may hold more JSON than all that is around it.
    nested = [(holder, key) for holder, key in places if _is_nested(holder[key])]
    holder, key = random.choice(nested if nested and random.random() < 0.6 else places)
    old, action = holder[key], random.randrange(8)
    if _is_nested(old):
        holder[key] = _mutated(old, random, words)
    elif action == 0 and holder is not root:
        del holder[key]
    elif action == 1 and isinstance(holder, list):
        holder.insert(key, old)
    elif action == 1:
        holder[random.choice(words)] = holder.pop(key) if random.random() < 0.5 else old
    elif action == 2:
        holder[key] = random.choice(OTHERS)
    elif action == 3:
        other, its_key = random.choice(places)
        holder[key] = json.loads(json.dumps(other[its_key]))
    elif isinstance(old, bool):
        holder[key] = not old
    elif isinstance(old, str):
        holder[key] = random.choice(words)
    else:
        near = [old - 1, old + 1] * 4 if isinstance(old, int) else []
        holder[key] = random.choice(NUMBERS + near)
    return json.dumps(root[0], separators=(",", ":"))


def mutate_second_line(data, random, words):
    """The first line says what the JSON is for, and any bytes may follow it."""
    lines = data.split(b"\n", 2)
    if len(lines) > 1 and random.random() < 0.85:
        with contextlib.suppress(ValueError, RecursionError):
            lines[1] = _mutated(lines[1], random, words).encode()
            return b"\n".join(lines)
    return lines[0] + b"\n" + mutate_bytes(b"\n".join(lines[1:]), random)
