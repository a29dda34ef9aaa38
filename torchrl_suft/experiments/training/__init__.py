"""Trains groups of seeds in one process."""
