"""The density of some columns given others, by Hall, Racine and Li (2004)."""
