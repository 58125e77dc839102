"""What stands behind `jaxguard.testing`.

`invariance` changes some inputs and sees what moves. `matching` compares two functions, and where
they differ `departure` walks back through the first, asking `contents` what the second has too.
"""
