"""A few cases in which every pair of values meets."""

import itertools
import random


def pairs_in(case):
    return set(itertools.combinations(case.items(), 2))


def pairwise_cases(factors, exists):
    chance = random.Random(0)
    uncovered = {
        ((a, x), (b, y))
        for a, b in itertools.combinations(factors, 2)
        for x, y in itertools.product(factors[a], factors[b])
        if exists({a: x, b: y})
    }
    cases = []
    while uncovered:
        wanted = dict(min(uncovered))
        drawn = (
            {name: wanted.get(name) or chance.choice(values) for name, values in factors.items()}
            for _ in range(200)
        )
        cases.append(max(filter(exists, drawn), key=lambda case: len(pairs_in(case) & uncovered)))
        uncovered -= pairs_in(cases[-1])
    return cases
