"""The settings of a run, and the options of its execution."""
