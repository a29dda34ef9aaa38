"""Distributes runs to worker processes, locally or on Ray."""
