"""Speed and memory beside the rivals. Run: make bench"""
