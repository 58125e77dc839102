"""Cycles in a directed graph, found without recursion: a file decides how deep the graph is."""

from collections.abc import Iterator, Sequence


def components(edges: Sequence[Sequence[int]]) -> list[list[int]]:
    """The strongly connected components, each before those that it has edges to.

    >>> components([[1], [2], [1, 3], []])
    [[0], [1, 2], [3]]
    """
    backward: list[list[int]] = [[] for _ in edges]
    for node, successors in enumerate(edges):
        for successor in successors:
            backward[successor].append(node)
    seen: set[int] = set()
    finished = [node for start in range(len(edges)) for node in _postorder(edges, start, seen)]
    seen = set()
    groups = (sorted(_postorder(backward, start, seen)) for start in reversed(finished))
    return [group for group in groups if group]


def is_cycle(component: Sequence[int], edges: Sequence[Sequence[int]]) -> bool:
    return len(component) > 1 or component[0] in edges[component[0]]


def _postorder(edges: Sequence[Sequence[int]], start: int, seen: set[int]) -> Iterator[int]:
    if start in seen:
        return
    seen.add(start)
    stack = [(start, iter(edges[start]))]
    while stack:
        node, successors = stack[-1]
        successor = next((other for other in successors if other not in seen), None)
        if successor is None:
            stack.pop()
            yield node
        else:
            seen.add(successor)
            stack.append((successor, iter(edges[successor])))
