"""What an estimate is made of: checked points, a kernel and its widths."""
