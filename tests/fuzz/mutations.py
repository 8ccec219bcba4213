"""Ways to damage bytes, nested data and tables. Each takes a `random.Random`, and gives a copy."""

import copy

import numpy as np

PIECES = (b"\0", b"\xff\xff\xff\x7f", b'"', b",", b";", b"\n", b"\t", b"-", b"1e9", b".", b" ")
JUNK = (
    *(None, True, -1, 0, 1, 3, 10**4, 10**9, 2**70, 0.5, float("nan"), float("inf")),
    *("", "Model", "os.system", [], [[]], [0], [10**5, 10**5], {}, {"a": 1}),
)
CELLS = (
    *("", " ", "n/a", "-", "0", "-0", "1.", ".5", "1,5", "1.234", "1 234", "1e5", "1e999", "+"),
    *("9" * 30, "9" * 5000, "1'000", "\u22123", "\u0663", "\u00b2", "\ufeff", "\xa0", "\u2028"),
    *('"', '""', '"a\nb"', "a,b", "# note", "sep=;", "label", "text", "x.png", "=1+1", "../a.jpg"),
    *("one two three four five", "x" * 200_000, "1," * 3000 + "x"),
)


def of_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at, piece, how = rng.randrange(len(content) + 1), rng.choice(PIECES), rng.random()
        if how < 0.4:
            content[at : at + 1] = rng.randbytes(1)
        elif how < 0.65:
            content[at : at + len(piece)] = piece
        elif how < 0.8:
            content[at : at + rng.randint(0, 6)] = piece
        elif how < 0.9:
            content[at:at] = content[rng.randrange(at + 1) : at]
        else:
            del content[at:]
    return bytes(content)


def of_array(array, rng):
    """Another shape, type or content."""
    flat = array.ravel()
    forms = (flat, flat[:1], flat[:0], flat[1:], flat[::-1], array[None], array.T, np.zeros(()))
    if rng.random() < 0.5:
        return np.array(rng.choice(forms))
    if rng.random() < 0.5:
        return np.ones(array.shape).astype(rng.choice(("?", "i1", "u8", "f2", ">f8", "c8", "S2")))
    changed, value = array.copy(), np.array(rng.choice((-1, 0, 2**31 - 1, 2**62, np.nan)))
    if array.size:
        with np.errstate(all="ignore"):
            changed.flat[rng.randrange(array.size)] = value.astype(array.dtype)
    return changed


def of_tree(tree, rng):
    """Lists and dicts with a part dropped, doubled, or replaced by junk or by another part."""
    tree = copy.deepcopy(tree)
    for _ in range(rng.choice((1, 1, 2))):
        if not (places := list(_places(tree))):
            break
        (parent, key), how = rng.choice(places), rng.random()
        if how < 0.15:
            del parent[key]
        elif how < 0.3:
            other, other_key = rng.choice(places)
            parent[key] = copy.deepcopy(other[other_key])
        elif how < 0.4 and isinstance(parent, list):
            parent.insert(key, parent[key])
        elif how < 0.8 and isinstance(parent[key], np.ndarray):
            parent[key] = of_array(parent[key], rng)
        elif how < 0.8 and isinstance(parent[key], tuple):
            parent[key] = tuple(of_tree(list(parent[key]), rng))
        else:
            parent[key] = copy.deepcopy(rng.choice(JUNK))
    return tree


def _places(item):
    for key, child in item.items() if isinstance(item, dict) else enumerate(item):
        yield item, key
        if isinstance(child, (dict, list)):
            yield from _places(child)


def of_table(text, delimiter, rng):
    """Other cells, rows and columns, saved with any delimiter, line end and encoding."""
    rows = [line.split(delimiter) for line in text.splitlines()]
    for _ in range(rng.randint(1, 3)):
        row, cell, how = rng.choice(rows), rng.choice(CELLS), rng.random()
        column = rng.randrange(len(row) + 1)
        if how < 0.4:
            row[column : column + 1] = [cell]
        elif how < 0.6:
            for each in rows[rng.randrange(2) :]:
                each[column : column + rng.choice((0, 1, 1))] = [cell]
        elif how < 0.7:
            rows = [each[:column] + each[column + 1 :] for each in rows]
        elif how < 0.9:
            rows.insert(rng.randrange(len(rows) + 1), rng.choice(([cell], row[:column], row[:])))
        else:
            rows = rows[: rng.randint(1, 3)]
    delimiter = rng.choice((delimiter, rng.choice(",;\t|")))
    text = rng.choice(("\n", "\r\n", "\r")).join(map(delimiter.join, rows))
    return text.encode(rng.choice(("utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252")), "replace")
