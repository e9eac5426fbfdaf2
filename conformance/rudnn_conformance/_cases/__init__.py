"""How a case is described and drawn. Nothing here runs a subject."""
