"""Format 1 in plain Python, written from docs/format.md. It is slow, and shares no code with the package.

Run it to fill in the answers of gpusample/known_answers.json after adding a case there.
"""

import bisect
import functools
import hashlib
import itertools
import json
import math
import operator
import struct
from fractions import Fraction
from pathlib import Path

ANSWERS = Path(__file__).parents[1] / "gpusample" / "known_answers.json"
B32, B64 = 2**32, 2**64


def key(purpose, *fields):
    data = b"".join(field.to_bytes(8, "little") for field in fields)
    return int.from_bytes(hashlib.blake2b(data, digest_size=8, person=purpose.encode()).digest(), "little")


def word(seed, i):
    z = (seed + (i + 1) * 0x9E3779B97F4A7C15) % B64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % B64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % B64
    return z ^ z >> 31


def philox_words(counter, keys):
    (c0, c1, c2, c3), (k0, k1) = counter, keys
    for _ in range(10):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = b // B32 ^ c1 ^ k0, b % B32, a // B32 ^ c3 ^ k1, a % B32
        k0, k1 = (k0 + 0x9E3779B9) % B32, (k1 + 0xBB67AE85) % B32
    return c0, c1, c2, c3


def philox(k, position, epoch):
    c = philox_words((position % B32, position // B32, epoch % B32, epoch // B32), (k % B32, k // B32))
    return c[0] + c[1] * B32, c[2] + c[3] * B32


def bits_of(x):
    return int.from_bytes(struct.pack("<d", x), "little")


def round_hash(x, k):
    h = (x * 0x21F0AAAD + k) % B32
    return (h ^ h >> 15) * 0x735A2D97 % B32


def feistel(n, k, tweak, x, backwards=False):
    b = max(2, (n - 1).bit_length() // 2)
    rows, pairs = max(4, math.ceil(Fraction(n, 2**b))), max(4, 1 + math.ceil(24 / b))
    keys = [word(B64 - 1 - k, j) ^ tweak for j in range(pairs)]
    while True:
        high, low = divmod(x, 2**b)
        for both in reversed(keys) if backwards else keys:
            if backwards:
                low = (low - (round_hash(high, both // B32) >> 32 - b)) % 2**b
                high = (high - round_hash(low, both % B32) * rows // B32) % rows
            else:
                high = (high + round_hash(low, both % B32) * rows // B32) % rows
                low = (low + (round_hash(high, both // B32) >> 32 - b)) % 2**b
        x = high * 2**b + low
        if x < n:
            return x


def permutation(n, seed, pass_, x, backwards=False):
    k = key("permutation", seed, n)
    return feistel(n, k, word(k, pass_), x, backwards)


def sliced(seed, length, size, outer=0, inner=False, start=0, step=1, modulus=0):
    """Like each order below, a function from (epoch, position) to an index."""

    def index(epoch, position):
        pass_, x = (epoch * -(-length // size) + position // size) % B64, position % size
        if inner:
            k = key("slice", seed, size, start, step)
            x, pass_ = feistel(size, k, word(k, pass_), x), 0
        x = start + step * x
        x = permutation(outer, seed, pass_, x) if outer else x
        return x % modulus if modulus else x

    return index


def sized_row(seed, epoch, size, width):
    k = key("sizes", seed)
    return [feistel(size, k, word(word(k, epoch), size), x) if x < size else -1 for x in range(width)]


def subset(seed, indices):
    return lambda epoch, position: indices[permutation(len(indices), seed, epoch, position)]


def split(n, seed, place):
    return permutation(n, key("split", seed), 0, place)


def stable_split(n, seed, fractions):
    shares, k = [round(f * 10**12) for f in fractions], key("stable split", seed)

    def dealt(blocks):
        left, counts = 1024 * blocks, []
        for j, share in enumerate(shares):
            counts.append(share and left * share // sum(shares[j:]))
            left -= counts[-1]
        return counts

    def part_of(item):
        block, x = divmod(item, 1024)
        quotas = map(operator.sub, dealt(block + 1), dealt(block))
        return bisect.bisect_right(list(itertools.accumulate(quotas)), permutation(1024, k, block, x))

    return list(map(part_of, n if isinstance(n, range) else range(n)))


def sample_key(seed, epoch, position, place=0):
    return key("sample", seed, epoch, position, place)


def weights_hash(weights):
    return sum(word(bits_of(w), i) for i, w in enumerate(weights) if w) % B64


def units(weights):
    """Each item's probability, in units of 2^-32 / n."""
    n, top = len(weights), math.frexp(max(weights))[1]
    v = [math.floor(Fraction(w) * Fraction(2) ** (64 - top)) for w in weights]
    ratio = Fraction(n * B32, sum(v))
    t = next(t for t in itertools.count(64) if ratio * 2**t >= 2**63)
    c = min(math.floor(ratio * 2**t), B64 - 1)
    q = [x * c >> t for x in v]
    missing, drawable = n * B32 - sum(q), [i for i in range(n) if q[i]]
    q[q.index(max(q))] += max(0, missing - len(drawable))
    for i in drawable[:missing]:
        q[i] += 1
    return q


def alias_table(weights):
    """(threshold, alias) of each bucket."""
    q = units(weights)
    table = [(0, i) for i in range(len(q))]
    lights, heavies = ([i for i, x in enumerate(q) if test(x)] for test in (B32.__gt__, B32.__lt__))
    for heavy, following in zip(heavies, [*heavies[1:], None], strict=False):
        while q[heavy] > B32:
            light = lights.pop(0)
            table[light] = (q[light], heavy)
            q[heavy] -= B32 - q[light]
        if q[heavy] < B32:
            table[heavy] = (q[heavy], following)
            q[following] -= B32 - q[heavy]
    return table


def alias(seed, weights):
    table = alias_table(weights)

    def index(epoch, position):
        a, b = philox(key("alias", seed), position, epoch)
        bucket = a * len(table) // B64
        return bucket if b % B32 < table[bucket][0] else table[bucket][1]

    return index


def ranges(seed, sizes, weights):
    masses = [size * Fraction(w) for size, w in zip(sizes, weights, strict=True)]
    bounds = [math.floor(2**63 * mass / sum(masses)) for mass in itertools.accumulate(masses)]

    def index(epoch, position):
        a, b = philox(key("ranges", seed), position, epoch)
        j = bisect.bisect_right(bounds, a // 2)
        return sum(sizes[:j]) + (b * B64 + a) * sizes[j] // 2**128

    return index


def exponential(a):
    u, halvings = (a >> 11 | 1) / 2**53, 0
    while u < 0.7071067811865476:
        u, halvings = 2 * u, halvings + 1
    s, series = (u - 1) / (u + 1), 0.0
    for j in reversed(range(9)):
        series = series * (s * s) + 2 / (2 * j + 1)
    return halvings * 0.6931471805599453 - s * series


def race(seed, weights, purpose="race"):
    orders = {}

    def race_key(epoch, i):
        x = max(1, bits_of(weights[i]) >> 52)
        m = Fraction(weights[i]) * Fraction(2) ** (1075 - x)
        return bits_of(exponential(philox(key(purpose, seed), i, epoch)[0]) / float(m)) // 2 - x * 2**51, i

    def index(epoch, position):
        if epoch not in orders:
            orders[epoch] = sorted(race_key(epoch, i) for i, w in enumerate(weights) if w)
        return orders[epoch][position][1]

    return index


def sum_tree(leaves):
    """Its levels, from the leaves up."""
    levels = [[float(leaf) for leaf in leaves]]
    while len(levels) == 1 or len(levels[-1]) > 1:
        levels.append([functools.reduce(operator.add, levels[-1][i : i + 8]) for i in range(0, len(levels[-1]), 8)])
    return levels


def descend(levels, a):
    scale = 2.0**500 if levels[-1][0] < 2.0**-500 else 1.0
    node, target = 0, (a >> 12) / 2**52 * (levels[-1][0] * scale)
    for level in reversed(levels[:-1]):
        children = [value * scale for value in level[8 * node : 8 * node + 8]]
        before = list(itertools.accumulate(children, initial=0.0))
        child = max(c for c, value in enumerate(children) if value and before[c] <= target)
        node, target = 8 * node + child, target - before[child]
    return node


def epochs_of(counter, rows):
    return [one % B64 for one in counter] if isinstance(counter, list) else [counter * B32 + i for i in range(rows)]


def ragged_draws(seed, weights, starts, sizes, count, replacement, counter=0):
    def draws(epoch, row):
        if not any(row):
            return []
        if not replacement:
            return list(map(functools.partial(race(seed, row), epoch), range(min(count, sum(map(bool, row))))))
        scale = Fraction(2) ** (63 - len(row).bit_length() - math.frexp(max(row))[1])
        sums = list(itertools.accumulate(math.floor(Fraction(w) * scale) for w in row))
        bits = (philox(key("ragged sums", seed), j, epoch)[0] for j in range(count))
        return [bisect.bisect_right(sums, a * sums[-1] // B64) for a in bits]

    rows = zip(epochs_of(counter, len(sizes)), starts, sizes, strict=True)
    return [(draws(epoch, weights[start : start + size]) + [-1] * count)[:count] for epoch, start, size in rows]


def without_excluded(seed, weights, drawn, exclusions, counter=0):
    table = alias_table(weights)

    def again(item, epoch, position, excluded):
        stream, tries = word(word(key("redraw", seed), epoch % B64), position), 0
        while item in excluded and tries < 32 + len(table) // 32:
            bucket = word(stream, 2 * tries) * len(table) // B64
            item, tries = (
                bucket if word(stream, 2 * tries + 1) % B32 < table[bucket][0] else table[bucket][1],
                tries + 1,
            )
        if item not in excluded:
            return item
        line = [part for i, (kept, other) in enumerate(table) for part in ((i, kept), (other, B32 - kept))]
        sums = list(itertools.accumulate(0 if item in excluded else units for item, units in line))
        return line[bisect.bisect_right(sums, word(stream, 2 * tries) * sums[-1] // B64)][0] if sums[-1] else -1

    def place(i, j):
        return (counter[i], j) if isinstance(counter, list) else (counter, i * len(drawn[0]) + j)

    return [[again(x, *place(i, j), set(exclusions[i])) for j, x in enumerate(row)] for i, row in enumerate(drawn)]


def row_draws(seed, matrix, count, replacement, counter=0):
    def draws(row, weights):
        tree = sum_tree(weights)
        drawn = [descend(tree, philox(key("row sums", seed), j, row)[0]) for j in range(count if replacement else 1)]
        if not replacement:
            racer = race(seed, [w * (i != drawn[0]) for i, w in enumerate(weights)], "row race")
            drawn += [racer(row, place) for place in range(count - 1)]
        return drawn

    return [draws(row, weights) for row, weights in zip(epochs_of(counter, len(matrix)), matrix, strict=True)]


def priority_draws(seed, priorities, start, count):
    tree = sum_tree(priorities)
    drawn = [descend(tree, philox(key("priorities", seed), j, 0)[0]) for j in range(start, start + count)]
    return drawn, [tree[0][i] / tree[-1][0] for i in drawn]


def dealer(seed, weights):
    """A tree's functions from a draw to its source and its number there, and from d to the counts of d draws."""
    scale = math.lcm(*(Fraction(w).denominator for w in weights))
    whole = [int(Fraction(w) * scale) for w in weights]
    sources = [j for j, w in enumerate(whole) if w]
    m = len(sources)
    sums = [0] * m + [whole[j] // math.gcd(*whole) for j in sources]
    for node in reversed(range(1, m)):
        sums[node] = sums[2 * node] + sums[2 * node + 1]

    def lighter(node):
        return 2 * node + (sums[2 * node + 1] < sums[2 * node])

    def count(node, p):
        s, t = sums[lighter(node)], sums[node]
        if t > 2**63:
            s, t = math.floor(Fraction(s * 2**63, t) + Fraction(1, 2)), 2**63
        k, r = divmod(p * s, t)
        return k + (r >= s and r > word(word(key("tree", seed), node), k) * t // B64)

    def deal(p):
        node = 1
        while node < m:
            light, before = lighter(node), count(node, p)
            node, p = (light, before) if count(node, p + 1) > before else (light ^ 1, p - before)
        return sources[node - m], p

    def counts(p):
        reached = {1: p}
        for node in range(1, m):
            reached[lighter(node)] = count(node, reached[node])
            reached[lighter(node) ^ 1] = reached[node] - reached[lighter(node)]
        return [reached[m + sources.index(j)] if j in sources else 0 for j in range(len(weights))]

    return deal, counts


def stages_in_effect(weights, length, stages):
    """(start, weights) of each."""
    by_start = {0: weights}
    for position, new in sorted(stages):
        epoch, p = divmod(position, length)
        by_start[epoch * length + min(length, math.ceil(Fraction(p, 1024)) * 1024)] = new

    def shares(stage):
        return [Fraction(w) / sum(map(Fraction, stage[1])) for w in stage[1]]

    return [next(alike) for _, alike in itertools.groupby(by_start.items(), shares)]


def mixture(seed, sizes, weights, length, stages=(), nested=None):
    """`nested` has, for some sources, the length of their own order and that order."""
    plan = [
        (start, start and word(key("stage", seed), start) // 4, *dealer(seed, new))
        for start, new in stages_in_effect(weights, length, stages)
    ]

    def index(epoch, position):
        (window, x), k = divmod(position, 1024), key("window", seed)
        d = (
            epoch * length
            + 1024 * window
            + feistel(min(1024, length - 1024 * window), k, word(word(k, epoch), window), x)
        )
        *earlier, (start, shift, deal, counts) = [stage for stage in plan if stage[0] <= d]
        j, p = deal(d + shift)
        p -= counts(start + shift)[j]
        for (begin, shift, _, counts), (end, *_) in zip(earlier, plan[1:], strict=False):
            p += counts(end + shift)[j] - counts(begin + shift)[j]
        first, k = sum(sizes[:j]), key("source", seed)
        if j in (nested or {}):
            return first + nested[j][1](*divmod(p, nested[j][0]))
        return first + feistel(sizes[j], k, word(word(k, first), p // sizes[j]), p % sizes[j])

    return index


def within_windows(k, edges, epoch, x):
    w = bisect.bisect_right(edges, x)
    return edges[w - 1] + feistel(edges[w] - edges[w - 1], k, word(word(k, epoch), edges[w - 1]), x - edges[w - 1])


def run_starts(n, lanes):
    return list(itertools.accumulate((len(range(lane, n, lanes)) for lane in range(lanes)), initial=0))


def windows(seed, edges, starts, firsts, lanes):
    runs = run_starts(edges[-1], lanes)

    def index(epoch, position):
        x = within_windows(key("chunk window", seed), edges, epoch, runs[position % lanes] + position // lanes)
        chunk = bisect.bisect_right(starts, x) - 1
        return firsts[chunk] + x - starts[chunk]

    return index


def chunks(seed, sizes, window, lanes):
    sizes = [size for size in sizes if size]

    @functools.cache
    def epoch_of(epoch):
        order = [permutation(len(sizes), key("chunks", seed), epoch, i) for i in range(len(sizes))]
        *starts, n = itertools.accumulate((sizes[c] for c in order), initial=0)
        edges = []
        for begin, end in itertools.pairwise(run_starts(n, lanes)):
            pieces = [begin, *(start for start in starts if begin < start < end)] if begin < end else []
            count = math.ceil(Fraction(len(pieces), window))
            edges += [pieces[w * len(pieces) // count] for w in range(count)]
        return windows(seed, [*edges, n], starts, [sum(sizes[:c]) for c in order], lanes)

    return lambda epoch, position: epoch_of(epoch)(epoch, position)


def group_buckets(groups, batch_size):
    return [([i for i, own in enumerate(groups) if own == group], batch_size) for group in dict.fromkeys(groups)]


def length_buckets(lengths, batch_size, max_tokens):
    rounded = [struct.unpack("f", struct.pack("f", length))[0] for length in lengths]
    left, buckets = sorted(range(len(lengths)), key=lambda i: (-rounded[i], i)), []
    while left:
        longest, limits = max(lengths[i] for i in left), [batch_size] if batch_size else []
        if max_tokens and longest:
            limits.append(min(Fraction(max_tokens) // Fraction(longest), 2**31 - 1))
        size = min(limits) if limits else buckets[-1][1] if buckets else 1
        count = size * max(2, sum(16 * rounded[i] >= 15 * rounded[left[0]] for i in left) // size)
        count = count if len(left) - count >= 2 * size else len(left)
        buckets.append((left[:count], size))
        left = left[count:]
    return buckets


def grouped(seed, buckets, together=1, whole=False):
    """The number of batches, and a function from (epoch, position) to one."""
    items, edges, batches = [], [0], []
    for members, size in buckets:
        places = range(len(items), len(items) + len(members))
        batches += [places[i : i + size] for i in range(0, len(places), size) if not whole or i + size <= len(places)]
        items += members
        edges.append(len(items))
    runs, rest = divmod(len(batches), together)

    def batch(epoch, position):
        (place, i), gap = divmod(position, together), permutation(runs + 1, key("last run", seed), epoch, 0)
        run = permutation(runs, key("runs", seed), epoch, place) if place < runs else gap
        places = batches[run * together + i + rest * (place < runs and run >= gap)]
        return [items[within_windows(key("bucket", seed), edges, epoch, x)] for x in places]

    return len(batches), batch


def read(index, length, epoch, start, step, count):
    """Evenly spaced places of an order's epochs laid end to end."""
    return [index((epoch + t // length) % B64, t % length) for t in range(start, start + count * step, step)]


def weights_of(case):
    weights = case["weights"] * case.get("repeat", 1)
    return [struct.unpack("f", struct.pack("f", w))[0] for w in weights] if case.get("dtype") == "float32" else weights


def table_of(weights):
    return [other * B32 + threshold for threshold, other in alias_table(weights)]


def answer(family, case):
    """The fields of a known answer that follow from the others."""
    seed, epoch, start, step, count = (case.get(name) for name in ("seed", "epoch", "start", "step", "count"))
    found, counter = {}, case.get("counters", case.get("counter", 0))
    if family == "ragged":
        rows = ragged_draws(seed, weights_of(case), case["starts"], case["sizes"], count, case["replacement"], counter)
        indices = list(itertools.chain(*rows))
    elif family == "exclusions":
        found["table"], rows = table_of(weights_of(case)), case["indices"]
        rows = (
            [rows[a : a + n] for a, n in zip(case["starts"], case["sizes"], strict=True)] if "starts" in case else rows
        )
        indices = list(itertools.chain(*without_excluded(seed, weights_of(case), case["drawn"], rows, counter)))
    elif family == "row_permutations" and "counters" in case:
        places = (divmod(start + i, case["width"]) for i in range(count))
        indices = [permutation(case["size"], seed, counter[row] % B64, x) for row, x in places]
    elif family == "alias_draws" and "counters" in case:
        found["table"], index = table_of(weights_of(case)), alias(seed, weights_of(case))
        indices = [index(counter[t // case["length"]] % B64, t % case["length"]) for t in range(start, start + count)]
    elif family == "lookup":
        indices = [permutation(case["size"], seed, epoch, start + i * step, case["inverse"]) for i in range(count)]
    elif family == "rows":
        rows = range(case["size"])[start::step]
        indices = [rows[permutation(len(rows), seed, 0, i)] for i in range(count)]
    elif family in ("summary", "alias_table", "winners"):
        weights = weights_of(case)
        positive = [bits_of(w) for w in weights if w]
        indices = [len(positive), min(positive), max(positive), weights_hash(weights)]
        if family != "summary":
            found["summary"] = indices
            indices = (
                table_of(weights) if family == "alias_table" else read(race(seed, weights), B64, epoch, 0, 1, count)
            )
    elif family == "few_draws":
        indices = read(alias(seed, weights_of(case)), B64, epoch, 0, 1, count)
    elif family == "row_permutations":
        order = functools.partial(permutation, case["size"], seed)
        indices = read(order, case["width"], case["counter"] * B32, start, 1, count)
    elif family == "sized":
        rows = zip(epochs_of(counter, len(case["sizes"])), case["sizes"], strict=True)
        indices = [index for row, size in rows for index in sized_row(seed, row, size, case["width"])]
    elif family == "alias_draws":
        found["table"] = table_of(weights_of(case))
        indices = read(alias(seed, weights_of(case)), case["length"], epoch, start, step, count)
    elif family == "windows":
        order = windows(seed, case["edges"], case["starts"], case["firsts"], case["lanes"])
        indices = read(order, case["edges"][-1], epoch, start, step, count)
    elif family == "chunks":
        order = chunks(seed, case["sizes"], case["window"], case["lanes"])
        indices = read(order, sum(case["sizes"]), epoch, start, step, count)
    elif family == "grouped":
        values, size, budget = case["values"] * case["repeat"], case["batch_size"], case.get("max_tokens")
        buckets = group_buckets(values, size) if case["by"] == "group" else length_buckets(values, size, budget)
        length, order = grouped(seed, buckets, case["together"], case["whole"])
        indices = [x for batch in read(order, length, epoch, start, step, count) for x in (len(batch), *batch)]
    elif family == "row_draws":
        weights, size = weights_of(case), case["size"]
        matrix = [weights[first : first + size] for first in range(0, len(weights), size)]
        indices = [index for row in row_draws(seed, matrix, count, case["replacement"], counter) for index in row]
        indices += [bits_of(sum_tree(row)[-1][0]) for row in matrix]
    elif family == "priority_updates":
        given = {i * i % case["modulus"]: weight for i, weight in enumerate(weights_of(case))}
        bad = [i for i in range(len(weights_of(case))) if i * i % case["modulus"] >= case["size"]]
        tree = sum_tree(0 if bad else given.get(slot, 0) for slot in range(case["size"]))
        indices = [bits_of(x) for level in tree for x in level]
        indices += [0, 1, bad[0], bad[0] ** 2 % case["modulus"]] if bad else [0] * 4
    elif family == "priorities":
        found["tree"] = [x for level in sum_tree(weights_of(case)) for x in level]
        drawn, shares = priority_draws(seed, weights_of(case), start, count)
        indices = [*drawn, *map(bits_of, shares), start + count, 0, 0, 0]
    elif family == "permutation":
        indices = read(sliced(seed, **case["slice"]), case["slice"]["length"], epoch, start, step, count)
    else:
        length, weights = case["length"], weights_of(case)
        if family in ("alias", "race"):
            order = (alias if family == "alias" else race)(seed, weights)
            found["order"] = f"{family} size={len(weights)} num_samples={length} weights={weights_hash(weights):016x}"
        elif family == "ranges":
            order = ranges(seed, case["sizes"], weights)
        else:
            nested = {j: (case["sizes"][j], lambda epoch, position: position) for j in case.get("sequential", ())}
            order = mixture(seed, case["sizes"], weights, length, case.get("stages", ()), nested)
        indices = read(order, length, epoch, start, step, count)
    digest = hashlib.sha256(" ".join(map(str, indices)).encode()).hexdigest()[:16]
    return found | {"first": indices[:4], "fingerprint": digest}


if __name__ == "__main__":
    families = [
        f' "{family}": [\n' + ",\n".join(f"  {json.dumps(case | answer(family, case))}" for case in cases) + "\n ]"
        for family, cases in json.loads(ANSWERS.read_text()).items()
    ]
    ANSWERS.write_text("{\n" + ",\n".join(families) + "\n}\n")


def cut_line(seed, lengths, size, overlap, epoch, shuffle=True):
    count = len(lengths)
    documents = [permutation(count, key("documents", seed), epoch, i) if shuffle else i for i in range(count)]
    line = [(document, token) for document in documents for token in range(lengths[document])]
    sequences = []
    for first in range(0, len(line) - size + 1 if shuffle else max(1, len(line) - overlap), size - overlap):
        runs = [list(run) for _, run in itertools.groupby(line[first : first + size], lambda token: token[0])]
        sequences.append([[run[0][0], run[0][1], run[-1][1] + 1] for run in runs])
    return sequences


def best_fit(seed, lengths, size, epoch, shuffle=True):
    full = [[[d, start, start + size]] for d, n in enumerate(lengths) for start in range(0, n - size + 1, size)]
    line, packs = sorted((d for d, n in enumerate(lengths) if n % size), key=lambda d: -(lengths[d] % size)), []
    rests = [lengths[d] % size for d in line]
    for rest in rests:
        fitting = [i for i, pack in enumerate(packs) if sum(pack) + rest <= size]
        packs.append([*(packs.pop(max(fitting, key=lambda i: (sum(packs[i]), i))) if fitting else []), rest])
    used, k = dict.fromkeys(rests, 0), key("bucket", seed)

    def span(rest):
        a, used[rest] = rests.index(rest), used[rest] + 1
        d = (
            line[a + feistel(rests.count(rest), k, word(word(k, epoch), a), used[rest] - 1)]
            if shuffle
            else line[a + used[rest] - 1]
        )
        return [d, lengths[d] - rest, lengths[d]]

    return full + [[span(rest) for rest in pack] for pack in sorted(packs, reverse=True)]


def packed(seed, lengths, size, whole=False, overlap=0, epoch=0, shuffle=True, truncate=False):
    """One epoch."""
    lengths = [min(n, size) for n in lengths] if truncate else lengths
    found = (
        best_fit(seed, lengths, size, epoch, shuffle)
        if whole
        else cut_line(seed, lengths, size, overlap, epoch, shuffle)
    )
    return [found[permutation(len(found), seed, epoch, p)] for p in range(len(found))] if shuffle else found


def lengths_hash(lengths):
    sums = [sum(n * word(0, i) for i, n in enumerate(lengths[a : a + 2**16])) for a in range(0, len(lengths), 2**16)]
    return hashlib.blake2b(b"".join((x % B64).to_bytes(8, "little") for x in sums), digest_size=8).hexdigest()


def lane_of(t, lanes, workers, step):
    """A position's lane, and its number among that lane's."""
    s, i = divmod(t, step)
    return s % workers * lanes + i % lanes, s // workers * (step // lanes) + i // lanes


def chunks_for_workers(seed, sizes, window, lanes, workers, step, epoch, joined):
    """One epoch."""
    n, ends = sum(sizes), list(itertools.accumulate(sizes))
    kept = [range(end - size, end) for end, size in zip(ends, sizes, strict=True) if size]
    order = [kept[permutation(len(kept), key("chunks", seed), epoch, i)] for i in range(len(kept))]
    line = [(c, index) for c, chunk in enumerate(order) for index in chunk]
    owners = [lane_of(epoch * n * joined + p, lanes, workers, step)[0] for p in range(n)]
    start, edges, places = 0, [], {}
    for lane in sorted(set(owners)):
        run = range(start, start := start + owners.count(lane))
        pieces = [x for x in run if x == run[0] or line[x][0] != line[x - 1][0]]
        count, places[lane] = -(-len(pieces) // window), iter(run)
        edges += [pieces[w * len(pieces) // count] for w in range(count)]
    k = key("chunk window", seed)
    return [line[within_windows(k, [*edges, n], epoch, next(places[lane]))][1] for lane in owners]


def mixture_in_lanes(seed, sizes, weights, stages, lanes, workers, step, nested):
    """The index at a position of the whole run."""
    m = lanes * workers
    reached = [sum(lane_of(t, lanes, workers, step)[0] == 0 for t in range(position)) for position, _ in stages]
    local = [(x, new) for x, (_, new) in zip(reached, stages, strict=True)]
    draws = {j: (2**62, lambda _, d, j=j: d * len(sizes) + j - sum(sizes[:j])) for j in range(len(sizes))}
    one_lane = mixture(seed, sizes, weights, 2**62, local, draws)

    def index(t):
        lane, x = lane_of(t, lanes, workers, step)
        x += permutation(1024, key("window", seed), x // 1024 * m + lane, x % 1024) - x % 1024
        d, j = divmod(one_lane(0, x), len(sizes))
        own, first = key("nested", seed, sum(sizes[:j])), sum(sizes[:j])
        order = nested[j](own) if j in nested else functools.partial(permutation, sizes[j], own)
        return first + order(*divmod(d * m + lane, sizes[j]))

    return index
