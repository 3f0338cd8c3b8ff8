"""`python -m lean_trainer`, which is also what `torchrun -m lean_trainer` starts."""

from lean_trainer._recipes.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
