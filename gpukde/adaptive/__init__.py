"""Widths that vary, and the regular nodes that stand in for many points where Gaussians are wide."""
