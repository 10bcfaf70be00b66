"""`python -m nnlab`."""

from nnlab.cli import process

if __name__ == "__main__":
    process()
