"""The public workflows, one function in each module."""
