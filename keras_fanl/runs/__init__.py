"""Load, save and guard run directories."""
