"""The lattice method: spread the points onto regular nodes, blur them, and read the result."""
