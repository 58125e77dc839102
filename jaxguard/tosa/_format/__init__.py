"""The `.tosa` file: its numbers, a graph as plain values, the reader and the writer."""
