"""`protocols/artifacts.md` in plain Python, one value at a time. It shares no code with the product."""

import json
import math
import struct

import msgpack
from blake3 import blake3

GROUPS = {"int8": 256, "int4": 64}
MAX_GAIN = 8.0


def float32(value):
    return struct.unpack("<f", struct.pack("<f", value))[0]


def floats(data):
    return list(struct.unpack(f"<{len(data) // 4}f", data))


def digest(domain, value):
    def ordered(item):
        if isinstance(item, dict):
            return {key: ordered(item[key]) for key in sorted(item)}
        return [ordered(each) for each in item] if isinstance(item, list) else item

    return blake3(b"p2pd/1/" + domain.encode() + b"\0" + msgpack.packb(ordered(value))).hexdigest()


def tensors_of(file):
    length = int.from_bytes(file[:8], "little")
    table, data = json.loads(file[8 : 8 + length]), file[8 + length :]
    return {name: data[slice(*t["data_offsets"])] for name, t in table.items() if name != "__metadata__"}


def bfloat16(data, index):
    return floats(b"\0\0" + data[2 * index : 2 * index + 2])[0]


def decode_int2(stored, tensor, tensors):
    earlier = [
        t for t in tensors if t["role"] == "trainable" and t["path"].encode() < tensor["path"].encode()
    ]
    first_byte = sum(math.ceil(math.prod(t["shape"]) / 4) for t in earlier)
    first_group = sum(math.ceil(math.prod(t["shape"]) / 128) for t in earlier)
    values = []
    for i in range(math.prod(tensor["shape"])):
        code = stored["p2pd:values"][first_byte + i // 4] >> 2 * (i % 4) & 3
        magnitude = bfloat16(stored["p2pd:magnitudes"], 2 * (first_group + i // 128) + code % 2)
        values.append(-magnitude if code >= 2 else magnitude)
    return values


def decode(file, tensor, codec, tensors=()):
    """`tensors` are all that the file holds, if there are others."""
    stored, path, count = tensors_of(file), tensor["path"], math.prod(tensor["shape"])
    if codec == "fp32" or tensor["role"] == "buffer":
        return floats(stored[path])
    if codec == "bf16":
        return [bfloat16(stored[path], i) for i in range(count)]
    if codec == "int2":
        return decode_int2(stored, tensor, tensors)
    data, scales = stored[f"{path}:values"], floats(stored[f"{path}:scales"])
    if codec == "int8":
        steps = struct.unpack(f"{count}b", data)
    else:
        steps = [(data[i // 2] >> 4 * (i % 2) & 15) - 8 for i in range(count)]
    return [step * scales[i // GROUPS[codec]] for i, step in enumerate(steps)]


def total(values):
    """From left to right. The built-in `sum` compensates, from Python 3.12 on."""
    result, *rest = values
    for value in rest:
        result += value
    return result


def mean(values, weights, trim):
    if dropped := math.floor(trim * len(values)):
        kept = sorted(value + 0.0 for value in values)[dropped:-dropped]
        return total(kept) / len(kept)
    return total(v * w for v, w in zip(values, weights, strict=True)) / math.fsum(weights)


def gain(weights, trim):
    if dropped := math.floor(trim * len(weights)):
        return min(math.sqrt(len(weights) - dropped), MAX_GAIN)
    shares = [weight / math.fsum(weights) for weight in weights]
    return min(1 / math.sqrt(math.fsum(share * share for share in shares)), MAX_GAIN)


def fold(tile):
    tile = tile + [0.0] * (256 - len(tile))
    while half := len(tile) // 2:
        tile = [tile[i] + tile[i + half] for i in range(half)]
    return tile[0]


def amplified(steps, powers, most):
    if most == 1:
        return steps
    result = []
    for first in range(0, len(steps), 256):
        tile, allowed = steps[first : first + 256], fold(powers[first : first + 256])
        own = fold([step * step for step in tile])
        factor = min(most, math.sqrt(allowed / own)) if own > 0 else most
        result += [step * factor for step in tile]
    return result


def in_line(old, buffers, weights, floor):
    """The indexes of the terms that count for a buffer. Each has an author of its own."""
    before, *peaks = (max([floor, *map(abs, values)]) for values in (old, *buffers))
    ranked, count = sorted(zip(peaks, weights, strict=True)), len(peaks)
    halfway = (i for i in range(count) if total(w for _, w in ranked[: i + 1]) >= math.fsum(weights) / 2)
    medians = [ranked[i][0] for i in sorted([(count - 1) // 2, count // 2, next(halfway, count - 1)])]
    usual = max(medians, key=lambda m: 1 if m == before else min(m, before) / max(m, before))
    heaviest = max(weight for peak, weight in ranked if peak == usual)
    reaches = [usual + (usual - before) * (min(max(weight / heaviest, 1), 32) - 1) for weight in weights]
    spans = [sorted([usual, reach]) for reach in reaches]
    return [t for t, (low, high) in enumerate(spans) if peaks[t] <= 16 * high and low <= 16 * peaks[t]]


def outer_step(parent, momentum, terms, tensors, settings):
    """Files in; the values of the next weights and momentum out. A term is (files, weight, scale)."""
    new_weights, new_momentum, trim = {}, {}, settings["trim"]
    weights, beta, ema = [weight for _, weight, _ in terms], settings["momentum"], settings["root_ema"]
    for tensor in tensors:
        path, is_buffer = tensor["path"], tensor["role"] == "buffer"
        olds = floats(tensors_of(parent)[path])
        carried = floats(tensors_of(momentum)[path]) if momentum and not is_buffer else [0.0] * len(olds)
        decoded = [
            ([decode(f, tensor, settings["codec"], tensors) for f in files], scale)
            for files, _, scale in terms
        ]
        heads, velocities, kept = [], [], range(len(terms))
        if not is_buffer:
            columns = [[total(each[i] for each in d) * s for d, s in decoded] for i in range(len(olds))]
            steps = [mean(column, weights, trim) for column in columns]
            if settings.get("rule") == "whitened":
                powers = [mean([x * x for x in column], weights, trim) for column in columns]
                steps = amplified(steps, powers, gain(weights, trim))
        elif settings.get("rule"):
            has_spread = path.endswith("running_mean") and path[:-4] + "var" in tensors_of(parent)
            spread = floats(tensors_of(parent)[path[:-4] + "var"]) if has_spread else []
            floor = math.sqrt(max([0, *map(abs, spread)])) / 4
            kept = in_line(olds, [d[-1] for d, _ in decoded], weights, floor)
        for i, old in enumerate(olds):
            if is_buffer:
                values = [d[-1][i] if s == 1 else (d[-1][i] - old) * s + old for d, s in decoded]
                heads.append(mean([values[t] for t in kept], [weights[t] for t in kept], trim))
                continue
            step = steps[i]
            if beta:
                velocities.append(carried[i] * beta + step)
                step += velocities[-1] * beta
            heads.append(step * ema + old if ema else old)
        new_weights[path] = struct.pack(f"<{len(heads)}f", *heads)
        if beta and not is_buffer:
            new_momentum[path] = struct.pack(f"<{len(velocities)}f", *velocities)
    return new_weights, new_momentum
