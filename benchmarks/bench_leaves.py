"""`guard` on very many leaves, where the cost of each buffer decides. Compiling takes minutes."""

from benchmarks.updates import compare_on


def main():
    for count in (500, 5000):
        shapes = [(40, 72), (72,), (72, 40), (40,), (24, 24)] * (count // 5)
        compare_on(f"{count} leaves", shapes)


if __name__ == "__main__":
    main()
