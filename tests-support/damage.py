"""Damages valid data in ways that know its structure, so that the reader's inner checks are met."""

import json
import struct

import torch

_NUMBERS = [0, 1, -1, 2, 3, 64, 65, 10**5, 10**9, 2**31, 2**32, 2**59, 2**63, 2**64, -(2**63) - 1]
_TEXTS = ["", ".", "..", "../x", "/", "a\\b", "\0", "\ud800", "é\x1b[2J", "x" * 5000, "1", "*"]
_OTHERS = [None, True, False, 0.5, -1.0, 1e300, float("inf"), float("nan"), 10**400]
_CONTAINERS = [[], {}, [[]], [None], [1, 1], [-1, -1], {"a": 1}, ["a", "b"]]
# Python could not write these. The first two lie near its limit on recursion.
_RAW_JSON = {f"<depth {n}>": "[" * n + "]" * n for n in (500, 900, 100_000)}
_RAW_JSON["<digits>"] = "9" * 5000
_DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float32]
_DTYPES += [torch.float64, torch.complex64, torch.float8_e4m3fn, torch.float8_e5m2]
_STORED_BITS = {"F4": 4, "F6_E2M3": 6, "BOOL": 8, "U8": 8, "F8_E4M3": 8, "F8_E8M0": 8, "BF16": 16}
_STORED_BITS |= {"U16": 16, "I32": 32, "F32": 32, "F64": 64, "C64": 64}


class _Again(str):
    """A key that a dict holds beside its equal."""

    __hash__ = object.__hash__

    def __eq__(self, other):
        return self is other


def _children(node):
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def _nodes(node):
    return [node, *(inner for _, child in _children(node) for inner in _nodes(child))]


def _other_text(random, text):
    at = random.randrange(len(text) + 1)
    extra = random.choice(["0", "9" * 19, ":", ".", "x", "/", "A"])
    return random.choice([text[:at], text[:at] + extra + text[at + 1 :], text + extra, text * 2])


def _other_tensor(random, tensor, storable):
    def poisoned():
        copy = tensor.float().flatten().clone()
        copy[:1] = random.choice([0, -1, 255, torch.inf, torch.nan])
        return copy.view(tensor.shape).to(tensor.dtype)

    changes = [
        lambda: tensor.float().to(random.choice(_DTYPES)),
        lambda: tensor.flatten()[1:],
        lambda: tensor.flatten(),
        lambda: tensor[None],
        lambda: tensor.new_empty(random.choice([(0,), (0, 8), (8, 0), (0, 1, 1), (2**40, 0, 0)])),
        lambda: tensor.new_zeros(()),
        poisoned,
    ]
    if not storable:
        changes += [
            lambda: tensor.new_zeros(()).expand(2**20, 2**20),
            lambda: tensor.to("meta"),
            lambda: torch.zeros(tensor.shape).to_sparse().to(tensor.dtype),
        ]
    return random.choice(changes)()


def _other(random, node, tree, kind):
    """Mostly something like ``node``, which gets further than a value of another type."""
    if isinstance(node, torch.Tensor) and (kind == "tensors" or random.random() < 0.7):
        return _other_tensor(random, node, kind == "tensors")
    if random.random() < 0.5:
        if type(node) is int:
            return random.choice([node - 1, node + 1, node * 2, -node, *_NUMBERS])
        if isinstance(node, str):
            texts = [each for each in _nodes(tree) if isinstance(each, str)]
            return random.choice([_other_text(random, node), *random.sample(texts, 1)])
        if isinstance(node, torch.dtype):
            return random.choice(_DTYPES)
    extras = list(_RAW_JSON) if kind == "json" else [torch.ones(2), torch.int8, b"\xff", (1, 2)]
    pool = random.choice([_NUMBERS, _TEXTS, _OTHERS, _CONTAINERS, extras, _nodes(tree)])
    return random.choice(pool)


def _shown(value):
    is_tensor = isinstance(value, torch.Tensor)
    return (value.dtype, value.shape, value.device, value.layout) if is_tensor else value


def _changed(case, node, tree, kind, path):
    random, items = case.random, _children(node)
    if not items or (path and random.random() < 0.15):
        value = _other(random, node, tree, kind)
        case.note(f"{path} = {_shown(value)!r}")
        return value
    # Between a chance for each child and one for each leaf, so that both are met.
    weights = [len(_nodes(child)) ** 0.5 for _, child in items]
    (at,) = random.choices(range(len(items)), weights)
    key, child = items[at]
    action = random.choices(["descend", "drop", "repeat", "rename"], [17, 1, 1, 1])[0]
    if action == "descend":
        items[at] = key, _changed(case, child, tree, kind, f"{path}[{key!r}]")
    elif action == "drop":
        del items[at]
    elif action == "repeat":
        again = _Again(key) if kind == "json" else f"{key}2"
        items.insert(at + random.randrange(2), (again, _other(random, child, tree, kind)))
    else:
        items[at] = (_other_text(random, str(key)) if kind != "objects" else at), child
    if action != "descend":
        case.note(f"{action} {path}[{key!r}]")
    return dict(items) if isinstance(node, dict) else type(node)(value for _, value in items)


def damaged_objects(case, tree):
    """A copy of nested dicts, lists and tuples with one change that a pickle could hold."""
    return _changed(case, tree, tree, "objects", "")


def damaged_tensors(case, tensors):
    """A copy of a dict of tensors with one change that safetensors could hold."""
    changed = _changed(case, tensors, tensors, "tensors", "")
    return {name: t.clone(memory_format=torch.contiguous_format) for name, t in changed.items()}


def damaged_json(case, tree):
    """The text of ``tree`` with one change, which may be a repeated key or very deep nesting."""
    if case.random.random() < 0.03:
        tree = case.random.choice([*_OTHERS, *_CONTAINERS, *_RAW_JSON])
        case.note(f"the whole = {tree!r}")
    else:
        tree = _changed(case, tree, tree, "json", "")
    text = json.dumps(tree)
    for stand_in, raw in _RAW_JSON.items():
        text = text.replace(f'"{stand_in}"', raw)
    return text


def damaged_bytes(case, data, within=None):
    """Cut, extended, with a flipped bit, or with a binary number overwritten."""
    random = case.random
    at = random.randrange(min(within or len(data), len(data)))
    number = struct.pack("<Q", random.choice(_NUMBERS) % 2**64)[: random.choice([1, 4, 8])]
    flipped = bytes([data[at] ^ 1 << random.randrange(8)])
    new, old = random.choice(
        [(b"", len(data)), (b"", 1), (number, 0), *[(flipped, 1), (number, len(number))] * 3]
    )
    case.note(f"{old} bytes at {at} become {new!r}")
    return data[:at] + new + data[at + old :]


def split_safetensors(data):
    (size,) = struct.unpack_from("<Q", data)
    return json.loads(data[8 : 8 + size]), data[8 + size :]


def join_safetensors(header, body):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + body


def damaged_safetensors(case, data):
    """Damaged as bytes or as JSON, or with a tensor that safetensors accepts and torch may not."""
    random, (header, body) = case.random, split_safetensors(data)
    how = random.choice(["bytes", "header", "dtype", "empty"])
    if how == "bytes":
        return damaged_bytes(case, data)
    if how == "header":
        return join_safetensors(damaged_json(case, header), body)
    name = random.choice([name for name in header if name != "__metadata__"])
    dtype = random.choice(list(_STORED_BITS))
    if how == "dtype":
        start, stop = header[name]["data_offsets"]
        count = (stop - start) * 8 // _STORED_BITS[dtype]
        shape = [1] * random.choice([0, 0, 1, 70]) + [count]
        header[name] |= {"dtype": dtype, "shape": shape}
    else:
        name, shape = name + "2", random.sample([0, *random.choices(_NUMBERS, k=2)], 3)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(body)] * 2}
    case.note(f"{name} is {dtype} {shape}")
    return join_safetensors(header, body)
