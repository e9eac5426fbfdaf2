"""Colours that read on a light or a dark page."""

RED = "#d1434b"
GREEN = "#2a9160"
AMBER = "#b9821a"
GREY = "#8a919e"
BLUE = "#2f6fde"
PEER_COLOURS = ("#e58a2e", "#2aa198", "#9467bd", "#d670ad", "#8c6d46", "#8a919e", "#a3a62b")
