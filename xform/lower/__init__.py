"""Passes from the loop nest to a launch plan."""
