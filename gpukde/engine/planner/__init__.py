"""Prices the methods and picks one."""
