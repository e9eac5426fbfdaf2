"""Colours that read on a light or a dark page."""

RED = "#d1434b"
GREEN = "#2a9160"
AMBER = "#b9821a"
GREY = "#8a919e"
BLUE = "#2f6fde"
PEER_COLOURS = ("#e58a2e", "#2aa198", "#9467bd", "#d670ad", "#8c6d46", "#8a919e", "#a3a62b")

# For the cards, the grid and the lists of changes.
HTML_STYLE = f"""<style>
.rudnn .failed {{ --tone: {RED} }} .rudnn .passed {{ --tone: {GREEN} }}
.rudnn .not_run {{ --tone: {AMBER} }} .rudnn .unsupported {{ --tone: {GREY} }}
.rudnn .faint {{ opacity: .65; font-weight: 400 }}
.rudnn a {{ color: {BLUE}; text-decoration: none }} .rudnn a:hover {{ text-decoration: underline }}
.rudnn.cards {{ display: grid; gap: .8rem; grid-template-columns: repeat(auto-fill, minmax(270px, 1fr)) }}
.rudnn .card {{ border: 1px solid {GREY}44; border-top: 3px solid var(--tone); border-radius: .4rem;
  padding: .5rem .8rem; font-size: .85rem; overflow-wrap: anywhere; line-height: 1.45 }}
.rudnn .card .headline {{ color: var(--tone); font-size: 1.2rem; font-weight: 600 }}
.rudnn table {{ font-size: .85rem; width: 100%; font-variant-numeric: tabular-nums }}
.rudnn th {{ font-weight: 600 }}
.rudnn.grid table {{ border-collapse: separate; border-spacing: 3px; table-layout: fixed }}
.rudnn.grid th {{ text-align: center; padding: 0 .2rem; overflow-wrap: anywhere; line-height: 1.25 }}
.rudnn.grid th[colspan] {{ border-bottom: 1px solid {GREY}66; vertical-align: bottom }}
.rudnn.grid th[scope=row] {{ text-align: left }}
.rudnn.grid td {{ text-align: center; padding: .12rem .1rem; border-radius: .25rem; color: var(--tone);
  background: color-mix(in srgb, var(--tone, {GREY}33) 15%, transparent) }}
.rudnn.grid td.failed {{ background: var(--tone); color: white; font-weight: 600 }}
.rudnn.list table {{ border-collapse: collapse; line-height: 1.4 }}
.rudnn.list th, .rudnn.list td {{ text-align: left; vertical-align: top; padding: .3rem .9rem .3rem 0;
  border-bottom: 1px solid {GREY}44; overflow-wrap: anywhere }}
.rudnn.list .word {{ color: var(--tone); font-weight: 600; white-space: nowrap }}
</style>"""
