"""Run the named benchmarks, or all of them, each in a process of its own."""

import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

known = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))
chosen = sys.argv[1:] or known
if unknown := set(chosen) - set(known):
    sys.exit(f"no benchmark named {', '.join(sorted(unknown))}; there are: {', '.join(known)}")
print(f"JAX {version('jax')}, Python {platform.python_version()}")
for name in chosen:
    print(f"\n# {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.bench_{name}"], check=True)
