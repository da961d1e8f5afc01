"""From any container to checked tables, and back to the library of the caller."""
